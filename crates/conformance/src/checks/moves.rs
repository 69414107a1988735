//! Pages that go to the host and come back, to any page of another runner, are whole.

use anyhow::{Context, Result, ensure};
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::sparse::{Budget, Sparse, Sparsity};
use tokmill_runtime::{Feature, Moves, Options, Platform, Sampling, Slot};

use crate::checks::sparse::policies;
use crate::driver::scoring::reporting;
use crate::driver::{Driver, Work};
use crate::programs::model::Model;
use crate::programs::texts::texts;

/// Of the page tables.
const PLACES: usize = 12;
const SLOT_BYTES: usize = 8 << 20;

fn settle(driver: &mut Driver) -> Result<()> {
    while !driver.runner.has_moved()? {
        std::thread::yield_now();
    }
    Ok(())
}

/// The reader is sparse and asks for experts, so it needs every field of the pages, and any snapshot.
pub fn round_trip(platform: &dyn Platform, model: Model) -> Result<String> {
    Feature::Moves.require(platform)?;
    let program = model.program();
    let texts = texts(&[220, 220]);
    let shape = program.attentions().last().context("the model has no attention")?;
    let sparsity = Sparsity { policies: policies(&shape)?, dense_layers: Vec::new() };
    let options = Options { sparsity, records_experts: true, ..model.options() };
    let sparse = Sparse {
        policy: 1,
        stateful: false,
        first: 1,
        last: 1,
        budget: Budget::Formula { top_k: 3, ratio: 0.0 },
        report: false,
    };
    let sampling = Sampling { sparse: Some(sparse), experts: true, ..reporting(0) };
    let mut lender = Driver::new(platform, &program, &options)?;
    let mut borrower = Driver::new(platform, &program, &options)?;
    let lent = lender.runner.add_slots(SLOT_BYTES)?;
    let borrowed = borrower.runner.add_slots(SLOT_BYTES)?;

    // The save follows a step in flight, and the next step overwrites its pages.
    let writer = lender.add_replay(&texts[0], 200, sampling.clone());
    let other = lender.add_text(&texts[1]);
    lender.keep_pages(writer);
    lender.step(vec![Work { snapshots: vec![PLACES * PAGE_TOKENS], ..writer.work(219, 20) }])?;
    let saves: Vec<_> = lender.pages(writer, PLACES).into_iter().zip((1..).map(Slot)).collect();
    let moved = saves.len() as u32;
    lender.runner.start_moves(Moves { saves, loads: Vec::new(), urgent: true })?;
    lender.release(writer);
    lender.step(vec![other.work(219, 0)])?;
    settle(&mut lender)?;

    let mut page = vec![0; lent.page_bytes()];
    for index in 0..moved {
        lent.read(Slot(1 + index), &mut page);
        borrowed.write(Slot(2 * index), &page);
    }
    let holder = borrower.add_text(&texts[0]);
    let reader = borrower.add_replay(&texts[0], 200, sampling);
    borrower.share(reader, holder, PLACES);
    borrower.new_snapshots(holder, &[PLACES * PAGE_TOKENS]);
    let loads = borrower.pages(holder, PLACES).into_iter().zip((0..).step_by(2).map(Slot)).collect();
    borrower.runner.start_moves(Moves { loads, ..Moves::default() })?;
    settle(&mut borrower)?;
    borrower.step(vec![reader.work(borrower.unscored(reader), 20)])?;

    let expected: Vec<_> = lender.finish()?.into_iter().map(|seen| seen.pick).collect();
    let got: Vec<_> = borrower.finish()?.into_iter().map(|seen| seen.pick).collect();
    ensure!(got == expected && got.len() == 20, "moved pages gave {:?}, and not {:?}", got.last(), expected.last());
    Ok(format!("{moved} pages of {} bytes", page.len()))
}
