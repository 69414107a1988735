//! `tokmill sparse eval`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tokmill_engine::{Attend, Delta, Engine, PAGE_TOKENS, Request, SparseSettings, TokenId};
use tokmill_frontend::{Conversation, Fields, Frontend, Input, Query};
use tokmill_policy::BUILT_IN;
use tokmill_program::sparse::Policy;

use super::chart::{Chart, Series};
use super::deltas;
use super::haystack::{Haystack, haystack};
use crate::cli::flags::ModelFlags;

const KEY_TOKENS: usize = 16;
const REPLY_TOKENS: usize = 32;
/// Each with the words that the reply starts with.
const KEY_QUESTION: [&str; 2] = ["What is the pass key?", "The pass key is"];
const OPEN_QUESTION: [&str; 2] = ["Retell this text in detail.", "The text"];
const COLUMNS: [&str; 4] = ["pass keys %", "agreement %", "mass kept %", "tokens/s"];

#[derive(Args)]
pub struct Eval {
    /// The pages to keep, first and last included
    #[arg(long, value_name = "PAGES", value_delimiter = ',', default_value = "8,16,32,64")]
    budgets: Vec<usize>,
    /// The length of each document
    #[arg(long, value_name = "N", default_value = "4000", value_parser = 64..=1 << 20)]
    tokens: i64,
    /// How many documents, each with its pass key at another depth
    #[arg(long, value_name = "N", default_value = "5", value_parser = 1..=1000)]
    trials: i64,
    /// A UTF-8 file to make the documents of [default: made-up sentences]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Where to draw the curves
    #[arg(long, value_name = "FILE", default_value = "sparse-eval.svg")]
    svg: PathBuf,
    #[command(flatten)]
    model: ModelFlags,
}

/// One way to attend, and the sums of its results.
struct Case {
    name: String,
    /// `None` is all, or what a policy's own budget says.
    pages: Option<usize>,
    settings: Option<SparseSettings>,
    keys_found: f64,
    agreement: f64,
    mass: f64,
    speed: f64,
}

impl Eval {
    pub fn run(mut self) -> Result<()> {
        let source = self.text.as_deref().map(super::read_text).transpose()?;
        let trials = self.trials as usize;
        let mut setup = self.model.setup().in_process();
        let sparse = &mut setup.engine.sparse;
        ensure!(
            sparse.settings.top_k.is_none() && sparse.settings.ratio.is_none(),
            "eval takes its budgets from --budgets"
        );
        if sparse.policies.is_empty() {
            sparse.policies = BUILT_IN.iter().map(|(name, _)| name.to_string()).collect();
        }
        let [first, last] = sparse.settings.ends();
        self.budgets.sort_unstable();
        self.budgets.dedup();
        ensure!(
            self.budgets[0] >= first.saturating_add(last),
            "a budget of {} has no room for the first {first} and the last {last} pages",
            self.budgets[0]
        );
        let svg = &self.svg;
        let cannot_write = || format!("cannot write {}", svg.display());
        ensure!(svg.extension().is_some_and(|ending| ending == "svg"), "--svg must name a file that ends in .svg");
        ensure!(std::path::absolute(svg)?.parent().is_some_and(Path::is_dir), "{}: no such folder", cannot_write());
        setup.engine.max_num_seqs.get_or_insert(64);
        // Drafts would blur the speeds.
        setup.engine.speculative.num_speculative_tokens = Some(0);
        let model = setup.load()?;
        let engine = model.engine();
        let tokens = self.tokens as usize;
        let context = engine.info().max_model_len;
        let too_long =
            format!("--tokens is {tokens}, but with a question and a reply it must fit in {context}; lower it");
        ensure!(tokens < context, too_long);

        let mut cases = cases(engine.policies(), &self.budgets, first, last);
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} documents")?;
        let bar = ProgressBar::new(trials as u64).with_style(style);
        let mut length = 0;
        for trial in 0..trials {
            let count = |text: &str| Ok(engine.tokenizer().encode(text, false)?.len());
            let document = haystack(source.as_deref(), tokens, trial, trials, count)?;
            let key_prompt = prompt(&model, &document, KEY_QUESTION)?;
            let prompt = prompt(&model, &document, OPEN_QUESTION)?;
            ensure!(key_prompt.len().max(prompt.len()) + REPLY_TOKENS < context, too_long);
            measure(engine, &document.key, [&key_prompt, &prompt], &mut cases, 1.0 / trials as f64)?;
            if trial + 1 == trials {
                cases.iter_mut().try_for_each(|case| case.time(engine, &prompt))?;
            }
            length += prompt.len() / trials;
            bar.inc(1);
        }
        bar.finish_and_clear();

        let title =
            format!("{trials} x {length} tokens ({} pages); {}", length.div_ceil(PAGE_TOKENS), engine.info().device);
        print_table(&title, &cases);
        std::fs::write(&self.svg, chart(title, &cases).svg()).with_context(cannot_write)?;
        eprintln!("drew {}", self.svg.display());
        Ok(())
    }
}

fn cases(policies: &[Policy], budgets: &[usize], first: usize, last: usize) -> Vec<Case> {
    let case = |name: &str, pages, settings| Case {
        name: name.into(),
        pages,
        settings,
        keys_found: 0.0,
        agreement: 0.0,
        mass: 0.0,
        speed: 0.0,
    };
    let newest = budgets.iter().map(|&pages| {
        let settings = SparseSettings { top_k: Some(0), last: Some(pages - first), ..SparseSettings::default() };
        case("newest pages", Some(pages), Some(settings))
    });
    let scored = policies.iter().flat_map(|policy| {
        let own = policy.budget.is_some().then_some(None);
        budgets.iter().copied().map(Some).chain(own).map(|pages| {
            let name = Some(policy.name.clone());
            let top_k = pages.map(|pages| pages - first - last);
            case(&policy.name, pages, Some(SparseSettings { policy: name, top_k, ..SparseSettings::default() }))
        })
    });
    std::iter::once(case("dense", None, None)).chain(newest).chain(scored).collect()
}

/// A question about a document, and the start of its reply. A model without a chat template gets plain text.
fn prompt(model: &Frontend, document: &Haystack, [question, start]: [&str; 2]) -> Result<Vec<TokenId>> {
    let asked = format!("{}\n\n{question}", document.text);
    if !model.has_chat_template() {
        return model.engine().tokenizer().encode(&format!("{asked}\n{start}"), true);
    }
    let messages = vec![json!({"role": "user", "content": asked}), json!({"role": "assistant", "content": start})];
    let input = Input::Conversation(Conversation { messages, ..Conversation::default() });
    let fields = Fields { continue_final_message: Some(true), ..Fields::default() };
    Ok(model.prompt_tokens(Query { input, fields, logprobs: None })?.remove(0))
}

/// Adds `weight` times each case's results on one document.
fn measure(engine: &Engine, key: &str, prompts: [&[TokenId]; 2], cases: &mut [Case], weight: f64) -> Result<()> {
    let all = |cases: &[Case], request: &dyn Fn(&Case) -> Request| -> Result<Vec<Vec<Delta>>> {
        let open: Result<Vec<_>, _> = cases.iter().map(|case| engine.submit(request(case))).collect();
        open?.into_iter().map(deltas).collect()
    };
    let [key_prompt, open_prompt] = prompts;
    let answers = all(cases, &|case| Request { ignore_eos: false, ..case.request(key_prompt, KEY_TOKENS, false) })?;
    let dense = all(&cases[..1], &|case| case.request(open_prompt, REPLY_TOKENS + 1, false))?;
    let forced: Vec<_> = dense[0].iter().filter_map(|delta| delta.token).collect();
    let replays =
        all(cases, &|case| Request { forced: forced.clone(), ..case.request(open_prompt, forced.len(), true) })?;
    for ((case, answer), replay) in cases.iter_mut().zip(answers).zip(replays) {
        let answer: String = answer.into_iter().map(|delta| delta.text).collect();
        case.keys_found += weight * f64::from(answer.contains(key));
        // The first token comes from the prompt's last position, which is dense.
        let each = weight / (replay.len() - 1) as f64;
        for logprobs in replay.into_iter().skip(1).filter_map(|delta| delta.logprobs) {
            let mass = logprobs
                .kept
                .map(|kept| kept.heads.iter().map(|head| head.mass).sum::<f32>() / kept.heads.len() as f32);
            case.agreement += each * f64::from(logprobs.rank == 1);
            case.mass += each * f64::from(mass.unwrap_or(1.0));
        }
    }
    Ok(())
}

impl Case {
    fn request(&self, prompt: &[TokenId], max_tokens: usize, report: bool) -> Request {
        let attend = match self.settings.clone() {
            Some(settings) => Attend::Sparsely(SparseSettings { report, ..settings }),
            None => Attend::Densely,
        };
        Request {
            prompt: prompt.to_vec(),
            max_tokens: Some(max_tokens),
            logprobs: report.then_some(0),
            attend,
            temperature: 0.0,
            ignore_eos: true,
            ..Request::default()
        }
    }

    /// Alone on the engine, by the median time from one token to the next.
    fn time(&mut self, engine: &Engine, prompt: &[TokenId]) -> Result<()> {
        let mut generation = engine.submit(self.request(prompt, REPLY_TOKENS, false))?;
        let mut times = Vec::new();
        while generation.blocking_next().transpose()?.is_some() {
            times.push(Instant::now());
        }
        let mut gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        gaps.sort_unstable();
        self.speed = gaps.get(gaps.len() / 2).map_or(0.0, |gap| gap.as_secs_f64().recip());
        Ok(())
    }

    fn figures(&self) -> [f64; 4] {
        [100.0 * self.keys_found, 100.0 * self.agreement, 100.0 * self.mass, self.speed]
    }
}

fn print_table(title: &str, cases: &[Case]) {
    println!("{title}\n\n{:<22}{:>6}{}", "policy", "pages", COLUMNS.map(|column| format!("{column:>14}")).concat());
    for case in cases {
        let name = case.name.escape_debug().to_string();
        let pages = match (case.pages, &case.settings) {
            (Some(pages), _) => pages.to_string(),
            (None, Some(_)) => "own".into(),
            (None, None) => "all".into(),
        };
        println!("{name:<22}{pages:>6}{}", case.figures().map(|figure| format!("{figure:>14.1}")).concat());
    }
}

fn chart(title: String, cases: &[Case]) -> Chart {
    let counted: Vec<_> = cases.iter().filter(|case| case.pages.is_some()).collect();
    let series = counted.chunk_by(|a, b| a.name == b.name && a.pages < b.pages).map(|cases| Series {
        name: cases[0].name.clone(),
        points: cases.iter().map(|case| (case.pages.unwrap_or_default(), case.figures())).collect(),
    });
    Chart { title, panels: COLUMNS, dense: cases[0].figures(), series: series.collect() }
}
