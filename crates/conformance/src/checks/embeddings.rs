//! Decoders whose rows bring vectors: in place of tokens, or as a source to attend across to.

use std::ops::Range;

use anyhow::{Result, ensure};
use tokmill_program::{Grid, Op, PAGE_TOKENS, Program};
use tokmill_runtime::drafts::Drafter;
use tokmill_runtime::{
    Admission, Draft, Embedding, Interpreter, Options, PageId, Platform, Precision, Row, Span, Step,
};

use crate::checks::accuracy::{BF16, LARGEST_OVER_MEAN, tolerance};
use crate::driver::scoring::reporting;
use crate::driver::{Driver, RequestId, Seen, compile, options};
use crate::programs::layers::Layers;
use crate::programs::model::{Model, VOCAB};
use crate::programs::source::{WIDTH, decoder_with_source};
use crate::programs::texts::texts;
use crate::random::Random;

/// On the mean error of a logprob: bf16's 0.17% over about 50 roundings, times the logits' spread of 1.
const TOLERANCE: f32 = BF16 * 7.0;

fn driver(platform: &dyn Platform, program: &Program) -> Result<Driver> {
    Driver::new(platform, program, &Options { embeddings: true, ..options(VOCAB, Precision::Auto, Precision::Auto) })
}

fn embedding(positions: Range<usize>, values: Vec<f32>) -> Embedding {
    Embedding::new(positions, values.into(), [0; 32])
}

/// Runs the requests side by side in chunks, and scores from position `first` on. Returns the picks by request.
fn score(driver: &mut Driver, ids: &[RequestId], chunk: usize, first: usize) -> Result<Vec<Vec<Seen>>> {
    while ids.iter().any(|&id| driver.unscored(id) > 0) {
        let work = |&id: &RequestId| {
            let len = driver.legal_len(id, driver.unscored(id).min(chunk));
            id.work(len, (driver.computed(id) + len).saturating_sub(first).min(len))
        };
        driver.step(ids.iter().filter(|&&id| driver.unscored(id) > 0).map(work).collect())?;
    }
    let seen = driver.finish()?;
    Ok(ids.iter().map(|&id| seen.iter().filter(|seen| seen.request == id).cloned().collect()).collect())
}

fn same_bits(a: &[Seen], b: &[Seen]) -> Result<()> {
    ensure!(a.len() == b.len() && !a.is_empty(), "{} picks, against {}", a.len(), b.len());
    for (a, b) in a.iter().zip(b) {
        ensure!(a.logprobs()?.top == b.logprobs()?.top, "{:?} from the {a}\n  but {:?} from the {b}", a.pick, b.pick);
    }
    Ok(())
}

fn matches(seen: &[Seen], expected: &[Seen], tolerance: f32) -> Result<String> {
    let mut errors = Vec::new();
    for (got, expected) in seen.iter().zip(expected) {
        errors.push((got.logprobs()?.logprob - expected.logprobs()?.logprob).abs());
    }
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    let largest = errors.iter().copied().fold(0.0, f32::max);
    let measured = format!("mean error {mean:.4} of {tolerance:.4}, largest {largest:.3}, {} picks", errors.len());
    ensure!(mean <= tolerance && largest <= LARGEST_OVER_MEAN * tolerance, measured);
    Ok(measured)
}

/// The table's own rows, given in place of other tokens, must change no bit.
pub fn in_place(platform: &dyn Platform, model: Model) -> Result<String> {
    let program = model.program();
    let text = texts(&[150]).remove(0);
    let Op::Embed { table } = &program.ops()[0] else { unreachable!("a text model starts with its table") };
    let mut blanked = text.clone();
    let runs = [0..3, 20..84, 84..85, 140..149];
    for run in runs.iter() {
        blanked[run.clone()].fill(1);
    }
    let given =
        runs.map(|run| embedding(run.clone(), text[run].iter().flat_map(|&id| table.row(id as usize)).collect()));
    let mut driver = driver(platform, &program)?;
    for chunk in [100, 37, 1] {
        let ids = [&text, &blanked, &text].map(|text| driver.add_text(text));
        driver.embed(ids[1], &given);
        let seen = score(&mut driver, &ids, chunk, 0)?;
        same_bits(&seen[0], &seen[1])?;
        same_bits(&seen[0], &seen[2])?;
        for id in ids {
            driver.release(id);
        }
    }
    Ok("the same bits as the tokens, in chunks of 100, 37 and 1".into())
}

/// Pictures of several shapes, beside a request that has none, for a model that does more with them than embed them.
pub fn pictures(platform: &dyn Platform, model: Model) -> Result<String> {
    let (program, texts) = (model.program(), texts(&[310, 40, 70]));
    let parts = program.embedding_parts();
    let mut random = Random::new(5);
    let mut picture = |start: usize, height: usize, width: usize| {
        let values = (0..parts * height * width * model.hidden).map(|_| random.centred(1.0)).collect();
        Embedding { grid: Grid { height, width }, parts, ..embedding(start..start + height * width, values) }
    };
    // Two of them touch, and the last spans several tiles of queries and of keys.
    let several = vec![picture(3, 5, 9), picture(59, 1, 1), picture(60, 11, 4), picture(150, 10, 14)];
    let pictures = [several, vec![], vec![picture(0, 8, 8)]];
    let add = |driver: &mut Driver, index: usize| {
        let id = driver.add_text(&texts[index]);
        driver.embed(id, &pictures[index]);
        id
    };
    let run = |driver: &mut Driver, chunk| {
        let ids = [0, 1, 2].map(|index| add(driver, index));
        // In small steps, the first is an owner.
        if chunk < PAGE_TOKENS {
            driver.keep_pages(ids[0]);
        }
        score(driver, &ids, chunk, 0).map(|seen| (ids, seen))
    };
    let options = Options { embeddings: true, placeholder: 7, ..model.options() };
    let (_, expected) = run(&mut Driver::new(&Interpreter, &program, &options)?, 80)?;
    let mut driver = Driver::new(platform, &program, &options)?;
    let (_, seen) = run(&mut driver, 80)?;
    let measured = matches(&seen.concat(), &expected.concat(), tolerance(&model))?;

    let (owners, in_small_steps) = run(&mut driver, 7)?;
    same_bits(&seen.concat(), &in_small_steps.concat())?;
    // In the shortest spans, on pages that end inside a picture, and on ones that end after it.
    for pages in [5, 8, 17] {
        let id = add(&mut driver, 0);
        driver.share(id, owners[0], pages);
        same_bits(&seen[0][pages * PAGE_TOKENS..], &score(&mut driver, &[id], 1, 0)?[0])?;
    }
    Ok(measured)
}

/// A draft model of another width has no use for the vectors, and must change no pick.
pub fn beside_a_draft_model(platform: &dyn Platform, model: Model, draft: Model) -> Result<String> {
    let picks = |drafts: usize| {
        let mut options = options(VOCAB, Precision::Auto, Precision::Auto);
        options.embeddings = true;
        options.drafter = Some(Drafter::Model(draft.program()));
        let mut runner = compile(platform, &model.program(), &options)?;
        let row = Row(0);
        let embeddings = vec![embedding(2..6, (0..4 * model.hidden).map(|at| (at as f32).sin()).collect())];
        let admissions = vec![Admission {
            row,
            tokens: vec![1; 9],
            prompt_len: 9,
            sampling: reporting(0),
            embeddings,
            ..Admission::default()
        }];
        let prompt = Span { row, start: 0, len: 9, new_pages: vec![PageId(0)], picks: 1, ..Span::default() };
        let draft = (drafts > 0).then_some(Draft { tokens: drafts, behind: 9, catch_up: 9, by_head: false });
        let next =
            Span { start: 9, len: 1 + drafts, new_pages: Vec::new(), picks: 1 + drafts, draft, ..prompt.clone() };
        let mut picks = Vec::new();
        for (admissions, span) in [(admissions, prompt), (Vec::new(), next)] {
            runner.forward(Step { admissions, spans: vec![span], ..Step::default() })?;
            runner.sample(Vec::new())?;
            picks.push(runner.wait()?.picks.remove(0));
        }
        anyhow::Ok(picks)
    };
    let with = picks(2)?;
    let without = picks(0)?;
    ensure!(with == without && !with[1].corrupted, "{with:?} with drafts, and {without:?} without");
    Ok("the same picks with drafts".into())
}

/// A decoder like Whisper's.
pub fn source(platform: &dyn Platform, len: usize) -> Result<String> {
    let Layers { program, mut random } = decoder_with_source(len);
    let start = program.text_start();
    let texts = texts(&[140, 4, 30]);
    let sources = [(); 3].map(|()| [embedding(0..len, (0..len * WIDTH).map(|_| random.centred(2.0)).collect())]);
    let add = |driver: &mut Driver, index: usize| {
        let id = driver.add_text(&[&vec![0; start][..], &texts[index]].concat());
        driver.embed(id, &sources[index]);
        id
    };
    let run = |driver: &mut Driver, chunk| {
        let ids = [0, 1, 2].map(|index| add(driver, index));
        score(driver, &ids, chunk, start).map(|seen| (ids, seen.concat()))
    };
    let expected = run(&mut driver(&Interpreter, &program)?, 250)?.1;
    let mut driver = driver(platform, &program)?;
    let (_, seen) = run(&mut driver, 250)?;
    let measured = matches(&seen, &expected, TOLERANCE)?;

    let (owners, in_small_steps) = run(&mut driver, len % PAGE_TOKENS + 1)?;
    same_bits(&seen, &in_small_steps)?;
    // Token by token, on the pages that another request made of the same source.
    let id = add(&mut driver, 2);
    driver.share(id, owners[2], start / PAGE_TOKENS);
    let token_by_token = score(&mut driver, &[id], 1, start)?.remove(0);
    let last_text = &seen[seen.len() + 1 - texts[2].len()..];
    same_bits(last_text, &token_by_token)?;
    Ok(measured)
}
