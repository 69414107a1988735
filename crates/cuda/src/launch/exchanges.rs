//! Lists the launches with which the ranks of a model exchange values. They have a whole bucket's rows, so their sizes are fixed.

use super::pass::{Batch, Pass};
use crate::abi::*;
use crate::lower::steps::{Gather, Join};
use crate::lower::{BufferId, Form, PLANE_CHANNELS};

/// The units of a row that a block of `join` moves.
const BLOCK_UNITS: usize = 1024;

impl<B: Batch> Pass<'_, B> {
    pub fn gather(&mut self, &Gather { from, to, piece, join, squares }: &Gather) {
        let (form, rows) = (self.plan[to].form, self.rows(to));
        let received = join.map_or(to, |join| join.pieces);
        let bytes = form.bytes(rows, piece);
        let mut collectives =
            vec![Collective::AllGather { from: self.planes(from).data, to: self.planes(received).data, bytes }];
        if let Some(squares) = squares {
            let values = Ptr::new(self.squares(squares, rows).0);
            collectives.push(Collective::AllReduce { values, element: Element::U64, count: rows });
        }
        self.push(Launch::exchange(collectives));
        let Some(Join { pieces, unit, units, sources }) = join else { return };

        let in_bytes = |channels: usize| (channels * form.channel_bytes()) as u32;
        let mut args = JoinArgs {
            stamp: self.stamp(),
            from: self.planes(pieces),
            to: self.planes(to),
            to_stride: 0,
            piece_bytes: in_bytes(piece),
            row_bytes: in_bytes(units * unit),
            unit_bytes: in_bytes(unit),
            sources,
        };
        if form == Form::Plain {
            (args.from.rows, args.to_stride) = (rows as u32, in_bytes(self.plan[to].width));
        }
        let launch = Launch::new(Variant::of("exchange.cu"), "join", 0, 256, args);
        self.push(Launch { grid: [rows as u32, units.div_ceil(BLOCK_UNITS) as u32], ..launch });
    }

    /// Sums a buffer over the ranks, of which all but one have zeros in each place.
    pub fn all_reduce(&mut self, id: BufferId) {
        let buffer = &self.plan[id];
        let element = if buffer.form == Form::Planes { Element::Bf16 } else { Element::F32 };
        let count = buffer.form.bytes(self.rows(id), buffer.width) / buffer.form.channel_bytes();
        self.push(Launch::exchange(vec![Collective::AllReduce { values: buffer.ptr(), element, count }]));
    }

    /// A buffer of planes.
    pub fn clear(&mut self, id: BufferId) {
        let row_bytes = 2 * self.plan[id].width.next_multiple_of(PLANE_CHANNELS) as u32;
        let args = ClearRowsArgs { stamp: self.stamp(), rows: self.planes(id), row_bytes };
        self.push(Launch::new(Variant::of("exchange.cu"), "clear", self.rows(id), 256, args));
    }
}
