//! Lowers what the ranks of a model exchange: each gets the whole of a value of which each has a piece.

use tokmill_program::shard::Cut;
use tokmill_program::{Op, Value};

use super::buffer::{BufferId, Form};
use super::builder::Builder;
use super::parts::PLANE_CHANNELS;
use super::steps::{Gather, Join, MatmulInput, Step};
use crate::abi::WIDEST_UNIT;

/// The channels that every rank sends, whatever it has.
pub fn padded_piece(cut: &Cut) -> usize {
    (0..cut.ranks()).map(|rank| cut.len(rank)).fold(0, usize::max).next_multiple_of(PLANE_CHANNELS)
}

/// For each channel, where it lies among the padded pieces of all ranks.
fn sources(cut: &Cut) -> Vec<usize> {
    let (mut sources, piece) = (vec![0; cut.width()], padded_piece(cut));
    for rank in 0..cut.ranks() {
        cut.channels(rank).enumerate().for_each(|(index, channel)| sources[channel] = rank * piece + index);
    }
    sources
}

impl<'a> Builder<'a> {
    /// How a value is cut, if this rank has only a piece of it.
    pub fn cut_of(&self, value: Value) -> Option<&'a Cut> {
        self.program.shard().map(|shard| &shard.parts[value.0].cut).filter(|cut| !cut.is_whole())
    }

    /// It goes in f32 if it is computed so, unless only matmuls read it.
    pub fn all_gather(&mut self, value: Value, x: Value, cut: &Cut, readers: &[Value]) {
        let takes_bf16 =
            |reader: &Value| matches!(self.program[*reader], Op::Linear { .. } | Op::ShardedExperts { .. });
        let is_for_matmuls = !readers.is_empty() && readers.iter().all(takes_bf16);
        let is_copied = self.settings.copies.iter().any(|&(copied, _)| copied == value);
        let in_bf16 = is_for_matmuls && !is_copied || self.precise_form(x) == Form::Planes;
        let form = if in_bf16 { Form::Planes } else { Form::Plain };
        let (from, to) = (self.in_form(x, form), self.result(value, form));
        let gather = self.gather_into(to, from, cut);
        self.push(value, Step::Gather(gather));
    }

    /// Makes a folded norm whole, if each rank has written it for its piece of `x`.
    pub fn gather_folded(&mut self, norm: Value, x: Value) {
        let Some(cut) = self.cut_of(x) else { return };
        let piece = self.folded[&norm];
        let planes = self.buffer(Form::Planes, self.rows_of(norm), cut.width());
        let gather =
            Gather { squares: piece.norm.map(|norm| norm.squares), ..self.gather_into(planes, piece.planes, cut) };
        self.folded.insert(norm, MatmulInput { planes, ..piece });
        self.push(norm, Step::Gather(gather));
    }

    /// The two buffers have one form, and the same rows.
    pub fn gather_into(&mut self, to: BufferId, from: BufferId, cut: &Cut) -> Gather {
        let (form, rows, piece) = (self.buffers[to.0].form, self.buffers[to.0].rows, padded_piece(cut));
        let (sources, width) = (sources(cut), cut.width());
        if form == Form::Planes && piece * cut.ranks() == width && sources.iter().copied().eq(0..width) {
            return Gather { from, to, piece, join: None, squares: None };
        }
        let widest = WIDEST_UNIT as usize / form.channel_bytes();
        let is_run = |run: &[usize]| run[0].is_multiple_of(widest) && run.iter().copied().eq(run[0]..run[0] + widest);
        let unit = if sources.chunks(widest).all(is_run) { widest } else { 1 };
        let mut units: Vec<f32> = sources.iter().step_by(unit).map(|source| (source / unit) as f32).collect();
        if form == Form::Planes {
            units.resize(width.next_multiple_of(PLANE_CHANNELS) / unit, -1.0);
        }
        let join = Join {
            pieces: self.buffer(form, rows, cut.ranks() * piece),
            unit,
            units: units.len(),
            sources: self.placer.vector(units),
        };
        Gather { from, to, piece, join: Some(join), squares: None }
    }
}
