//! Streams one answer: `cargo run --release --example chat -- [MODEL] [QUESTION]`.

use std::io::{self, Write};

use tokmill::{Message, Model, Options, Params};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let name = args.next().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let question = args.next().unwrap_or("Why is the sky blue?".into());

    let model = Model::load(&name, &Options::default())?;
    let mut params = Params::default();
    params.max_tokens = Some(128);
    params.temperature = Some(0.0);
    for piece in model.chat(&[Message::user(question)], &params)? {
        print!("{}", piece?.text);
        io::stdout().flush()?;
    }
    println!();
    Ok(())
}
