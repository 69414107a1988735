//! Times one rank's shard of Llama 3 70B on one card, with its exchanges left out, and counts their bytes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tokmill_conformance::large::{program, shapes};
use tokmill_program::shard::Split;
use tokmill_program::{Op, PAGE_TOKENS, Program};
use tokmill_runtime::{Admission, Batching, Options, PageId, Row, Runner, Span, Step};

const LAYERS: usize = 80;
const PROMPT: usize = 128;
const STEPS: usize = 64;
const ROW_PAGES: usize = (PROMPT + 2 * STEPS) / PAGE_TOKENS;
/// Bytes a second, as measured on an H100.
const READ_LIMIT: f64 = 3.23e12;

fn submit(runner: &mut dyn Runner, step: Step) {
    runner.forward(step).unwrap();
    runner.sample(Vec::new()).unwrap();
}

fn admit(runner: &mut dyn Runner, index: usize) {
    let row = Row(index as u32);
    let admission = Admission { row, tokens: vec![1; PROMPT], prompt_len: PROMPT, ..Admission::default() };
    let new_pages = (0..ROW_PAGES).map(|page| PageId((index * ROW_PAGES + page) as u32)).collect();
    let span = Span { row, len: PROMPT, new_pages, picks: 1, ..Span::default() };
    submit(runner, Step { admissions: vec![admission], spans: vec![span], ..Step::default() });
    runner.wait().unwrap();
}

fn decode(rows: usize, start: usize) -> Step {
    let span = |row| Span { row: Row(row), start, len: 1, picks: 1, ..Span::default() };
    Step { spans: (0..rows as u32).map(span).collect(), ..Step::default() }
}

/// With two steps in flight, as the engine has.
fn step_time(runner: &mut dyn Runner, rows: usize) -> Duration {
    (0..rows).for_each(|row| admit(runner, row));
    submit(runner, decode(rows, PROMPT));
    let ends = (1..=STEPS).map(|step| {
        submit(runner, decode(rows, PROMPT + step));
        runner.wait().unwrap();
        Instant::now()
    });
    let mut times: Vec<_> = ends.collect::<Vec<_>>().windows(2).map(|pair| pair[1] - pair[0]).collect();
    runner.wait().unwrap();
    times.sort();
    times[times.len() / 2]
}

fn kernel_times(runner: &mut dyn Runner, rows: usize) -> BTreeMap<&'static str, Duration> {
    runner.profile(true).unwrap();
    submit(runner, decode(rows, PROMPT + STEPS + 1));
    let mut totals = BTreeMap::new();
    for kernel in runner.wait().unwrap().kernels {
        *totals.entry(kernel.name).or_default() += kernel.duration;
    }
    runner.profile(false).unwrap();
    totals
}

/// How many exchanges a step has, and the bytes that one rank puts into them.
fn exchanges(shard: &Program, options: &Options, rows: usize) -> (usize, usize) {
    let list = tokmill_cuda::launch_list(shard, options, rows, rows).unwrap();
    let lines = list.lines().filter(|line| line.contains(" all-"));
    let sizes = lines.clone().flat_map(str::split_whitespace).filter_map(|word| word.split_once('='));
    (lines.count(), sizes.map(|(_, bytes)| bytes.parse::<usize>().unwrap()).sum())
}

#[test]
#[ignore = "needs a GPU with 40 GiB"]
fn a_shard_of_a_70b_model_reads_its_weights_at_most_of_the_cards_rate() {
    let whole = program(&shapes()[0], LAYERS);
    let options = Options { pages: Some(64 * ROW_PAGES), ..Options::new(Batching::new(64, 64, 512), 4096, 128_256) };
    let mut shares = Vec::new();
    for ranks in [4, 8] {
        let shard = Split { ranks, expert_parallel: false }.shard(0, &whole, &[], &[]);
        let read = shard.ops().iter().filter(|op| matches!(op, Op::Linear { .. })).flat_map(|op| op.weights());
        let bytes: usize = read.map(|weight| weight.bytes().len()).sum();
        let mut runner = tokmill_cuda::compile_lone_shard(&shard, &options).unwrap();
        for rows in [1, 64] {
            let time = step_time(&mut *runner, rows);
            let share = bytes as f64 / READ_LIMIT / time.as_secs_f64();
            let (count, sent) = exchanges(&shard, &options, rows);
            println!("{ranks} ranks, {rows} rows: {time:.2?} for {bytes} bytes, {share:.3} of the read limit");
            println!("  {count} exchanges of {sent} bytes\n  {:.2?}", kernel_times(&mut *runner, rows));
            shares.extend((rows == 1).then_some(share));
        }
    }
    assert!(shares.iter().all(|share| (0.5..1.6).contains(share)), "{shares:?}");
}
