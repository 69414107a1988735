//! Tells the device which pages hold the recurrent states of a step's rows.

use std::mem::offset_of;

use anyhow::{Result, ensure};
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::{PageId, Row, Step};

use super::patches::Writer;
use super::rows::HostRow;
use crate::abi::{Ptr, StateRow};
use crate::launch::{CLEARED_PAGES, States};

fn ids(pages: &[PageId]) -> Vec<u32> {
    pages.iter().map(|page| page.0).collect()
}

fn tables(states: &States, row: Row) -> Ptr<u32> {
    states.resume.tables.at(row.0 as usize * states.resume.row_stride as usize)
}

/// `rows` are as they were before the step, and the pool has `pages`.
pub fn write(
    step: &Step,
    rows: &[HostRow],
    states: &States,
    (pages, most_drafts): (usize, usize),
    writer: &mut Writer,
) -> Result<()> {
    let mut fresh = Vec::new();
    for span in &step.spans {
        let admission = step.admissions.iter().find(|admission| admission.row == span.row);
        states.pages.check(admission, span, pages)?;
        ensure!(span.drafts() <= most_drafts && (span.row.0 as usize) < rows.len(), "{span:?} is past the limits");
        let record = states.resume.rows.at(span.row.0 as usize);
        if let Some(admission) = admission {
            // Snapshots are written apart, since a step's writes take effect in no particular order.
            const { assert!(offset_of!(StateRow, snapshots) == 3 * size_of::<u32>()) };
            writer.write(record.word(offset_of!(StateRow, is_new)), &[1u32, 0, 0])?;
            writer.write(tables(states, span.row), &[ids(&admission.state), ids(&admission.restore)].concat())?;
        }
        if !span.snapshots.is_empty() {
            let positions = span.snapshots.iter().map(|snapshot| snapshot.position as u32);
            let words: Vec<u32> = [span.snapshots.len() as u32].into_iter().chain(positions).collect();
            writer.write(record.word(offset_of!(StateRow, snapshots)), &words)?;
            let all: Vec<u32> = span.snapshots.iter().flat_map(|snapshot| ids(&snapshot.pages)).collect();
            writer.write(tables(states, span.row).at(states.pages.working + states.pages.snapshot), &all)?;
        }
        let mapped = if admission.is_some() { 0 } else { rows[span.row.0 as usize].tables.places() };
        let filled = (span.start / PAGE_TOKENS).saturating_sub(mapped);
        fresh.extend(span.new_pages.iter().skip(filled).map(|page| page.0));
    }
    // A page that is yet to be filled may have held a state.
    ensure!(fresh.iter().all(|&page| (page as usize) < pages), "a step leaves the pool");
    for pages in fresh.chunks(CLEARED_PAGES) {
        writer.write(states.cleared, pages)?;
        writer.apply_and_run(states.clear(pages.len()))?;
    }
    Ok(())
}
