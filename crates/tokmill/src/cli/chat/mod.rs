//! `tokmill chat`: the conversation's loop. A reply comes from a `local` model or a `remote` server.

mod input;
mod local;
mod printer;
mod remote;
mod source;

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args};
use serde_json::json;

use self::input::{Entry, HELP, Input};
use self::local::Local;
use self::printer::Printer;
use self::remote::Remote;
use self::source::{Sampling, Source};
use super::flags::ModelFlags;

#[derive(Args)]
#[command(mut_arg("name", |model| model.required_unless_present("url")))]
pub struct Chat {
    /// Talk to a running server, such as http://127.0.0.1:8000; MODEL is then one of its names, and may be left out
    #[arg(long)]
    url: Option<String>,
    /// That server's key [default: TOKMILL_API_KEY or VLLM_API_KEY]
    #[arg(long, value_name = "KEY", requires = "url")]
    api_key: Option<String>,
    /// Instructions that open the conversation
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// 0 always picks the likeliest token [default: the model's]
    #[arg(long)]
    temperature: Option<f32>,
    /// The longest reply [default: the rest of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    model: ModelFlags,
}

impl Chat {
    pub fn run(self, line: &ArgMatches) -> Result<()> {
        let opening = Vec::from_iter(self.system_prompt.iter().map(|text| json!({"role": "system", "content": text})));
        let source = self.source(line)?;
        let interactive = io::stdin().is_terminal();

        let interrupted = Arc::new(AtomicBool::new(false));
        let runtime = super::new_runtime()?;
        if interactive {
            eprintln!("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.");
            let mut interrupts = runtime.block_on(async { super::signals::interrupts() })?;
            let flag = interrupted.clone();
            runtime.spawn(async move {
                while interrupts.recv().await.is_some() {
                    flag.store(true, Ordering::Relaxed);
                }
            });
        }

        let mut input = Input::new(interactive)?;
        let mut messages = opening.clone();
        loop {
            match input.read()? {
                Entry::Exit => return Ok(()),
                Entry::Help => eprintln!("{HELP}"),
                Entry::Reset => messages.clone_from(&opening),
                Entry::Message(text) => {
                    messages.push(json!({"role": "user", "content": text}));
                    interrupted.store(false, Ordering::Relaxed);
                    let pieces = source.reply(&messages).take_while(|_| !interrupted.load(Ordering::Relaxed));
                    match Printer::new().print(pieces) {
                        Ok(text) => messages.push(json!({"role": "assistant", "content": text})),
                        Err(error) if interactive => {
                            messages.pop();
                            eprintln!("error: {error:#}\nUp brings the message back, and /reset starts again.");
                        }
                        Err(error) => return Err(error),
                    }
                }
            }
        }
    }

    fn source(self, line: &ArgMatches) -> Result<Box<dyn Source>> {
        let sampling = Sampling { temperature: self.temperature, max_tokens: self.max_tokens };
        let Some(url) = self.url else { return Ok(Box::new(Local::load(self.model.setup(), sampling)?)) };
        let model_flags = ModelFlags::augment_args(clap::Command::new("chat"));
        let is_given = |flag: &&clap::Arg| line.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
        let mut given = model_flags.get_arguments().filter(is_given).filter_map(clap::Arg::get_long);
        if let Some(flag) = given.find(|&flag| flag != "model") {
            bail!("--{flag} cannot change the server at --url; give it to `tokmill serve`");
        }
        let model = line.get_one::<String>("name").or(line.get_one("model")).cloned();
        let key = match self.api_key {
            None => super::serve::key_from_environment()?,
            given => given,
        };
        Ok(Box::new(Remote::connect(&url, key, model, sampling)?))
    }
}
