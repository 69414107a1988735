//! Carries back the experts that pages have recorded, for the rows that ask.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tokmill_runtime::{Pick, Routing, Rows, Span};

use super::rows::HostRow;
use crate::abi::{Launch, ReadRoutesArgs, RouteQuery, Variant};
use crate::driver::{Gpu, Pinned};
use crate::launch::Decoder;

pub fn launch(queries: usize, args: ReadRoutesArgs) -> Launch {
    Launch { grid: [queries as u32, 16], ..Launch::new(Variant::of("rows.cu"), "read_routes", 0, 256, args) }
}

#[derive(Default)]
pub struct RouteReports {
    /// Both only grow, since freeing pinned memory waits for the device.
    memory: Option<(Pinned<RouteQuery>, Pinned<u16>)>,
    /// Each draw that has experts, and where they are.
    draws: Vec<(usize, Range<usize>)>,
}

impl RouteReports {
    /// The launch that follows a step's forward pass, if any row asks. A span that moves back stays past its prompt.
    pub fn plan(
        &mut self,
        spans: &[Span],
        rows: &[HostRow],
        decoder: &Decoder,
        gpu: &Arc<Gpu>,
    ) -> Result<Option<Launch>> {
        self.draws.clear();
        let (record, width) = (decoder.record.experts, decoder.record.width);
        if record.is_null() {
            return Ok(None);
        }
        let mut end = 0;
        for (draw, (row, position)) in Rows::picks(spans).enumerate() {
            let row = &rows[row.0 as usize];
            if let positions @ 1.. = Routing::reported(row.prompt_len, position).len() * usize::from(row.wants_experts)
            {
                self.draws.push((draw, end..end + positions * width));
                end += positions * width;
            }
        }
        if end == 0 {
            return Ok(None);
        }
        let pin = || anyhow::Ok((Pinned::new(gpu, decoder.scratch.picks)?, Pinned::new(gpu, end.next_power_of_two())?));
        let memory = self.memory.take().filter(|(_, experts)| experts.len() >= end).map_or_else(pin, Ok)?;
        let (queries, experts) = self.memory.insert(memory);
        let query = |(draw, range): &(usize, Range<usize>)| RouteQuery {
            draw: *draw as u32,
            positions: (range.len() / width) as u32,
            to: experts.ptr().at(range.start),
        };
        queries.write(0, &self.draws.iter().map(query).collect::<Vec<_>>());
        let (draws, rows) = (decoder.scratch.sampler.draws, decoder.scratch.step.rows);
        Ok(Some(launch(
            self.draws.len(),
            ReadRoutesArgs { queries: queries.ptr(), draws, rows, record, width: width as u32 },
        )))
    }

    /// Adds them to the picks of their step, which has ended.
    pub fn read(&self, picks: &mut [Pick]) {
        if let Some((_, experts)) = &self.memory {
            self.draws.iter().for_each(|(draw, range)| picks[*draw].experts = experts.read(range.clone()));
        }
    }
}
