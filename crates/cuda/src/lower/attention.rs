//! Lowers attention: the `rotate` kernel that prepares its heads, and attention itself.

use std::f32::consts::LOG2_E;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_program::{Attention, Kv, LayerCache, Op, PAGE_TOKENS, Program, Rope, Value, Weight};

use super::buffer::{BufferId, Form};
use super::builder::{Builder, Kind};
use super::heads::{AttentionKernel, HeadLayout};
use super::node::{Heads, Rotation};
use super::parts::PLANE_CHANNELS;
use super::steps::{Attend, CosSin, KeyOrder, Queries, Rotate, Step, WideAttention};
use crate::abi::Ptr;

/// The queries of a wide head that are computed at a time. More fills more multiprocessors; fewer needs less memory.
pub const QUERY_BAND: usize = 4096;

/// What the attention ops of a program share.
pub struct Attentions {
    /// Those that `rotate` applies. Their pairs lie end to end in each half of a row of `cos_sin`.
    pub ropes: Vec<Arc<Rope>>,
    pub cos_sin: BufferId,
    /// An encoder's layers reuse their pages. These are the layouts that they have, each with its number of pages.
    pub encoder_parts: Vec<(Attention, usize)>,
}

const WIDEST_FUSED_HEAD: usize = 128;

/// Whether two matmuls do an attention's sums. They are faster for one wide head, such as a VAE's.
pub fn is_by_matmuls(program: &Program, value: Value, kind: Kind) -> bool {
    let (Op::Attention { q, kv: Kv::Pair { k, .. }, shape, sinks: None }, Kind::Encoder(1)) = (&program[value], kind)
    else {
        return false;
    };
    let sees_all = !shape.causal && shape.window.is_none() && program.origin(*q) == program.origin(*k);
    sees_all && shape.heads == 1 && shape.value_dim == shape.head_dim && shape.head_dim > WIDEST_FUSED_HEAD
}

impl Attentions {
    pub fn new(b: &mut Builder) -> Self {
        let cos_sin = b.buffer_of(Form::Plain, b.rows_of(b.program.output()), 0, 0);
        Self { ropes: Vec::new(), cos_sin, encoder_parts: Vec::new() }
    }

    pub fn lower(&mut self, b: &mut Builder, value: Value, heads: &Heads) -> Result<()> {
        if is_by_matmuls(b.program, value, b.settings.kind) {
            by_matmuls(b, value, heads);
            return Ok(());
        }
        let shape = heads.shape;
        HeadLayout::check(&shape)?;
        let q = b.in_form(heads.q, Form::Planes);
        let stored = match heads.kv {
            Kv::Pair { k, v } => Some([k, v]),
            Kv::Latent { k } => Some([k, k]),
            Kv::Shared { .. } | Kv::Target { .. } => None,
        };
        let keys_and_values = stored.map(|both| both.map(|input| b.in_form(input, Form::Planes)));
        let mut leads = [0, 1].map(|input| heads.leads.map(|both| b.in_form(both[input], Form::Planes)));
        let order = KeyOrder { lead: heads.leads.map_or(0, |[_, k]| b.program.width(k)), pairs: heads.pairs };
        let layout = HeadLayout::new(&shape, b.settings.keys(), b.settings.kv, b.settings.target);
        // The wide kernel reads whole planes where they are. Sparse attention needs its queries in one place.
        let may_stay = layout.kernel == AttentionKernel::Wide && order.lead.is_multiple_of(PLANE_CHANNELS);
        let q_lead = leads[0].take_if(|_| may_stay && heads.gains[0].is_none() && !b.settings.is_sparse);
        let cos_sin = heads.rotation.map(|rotation| match rotation {
            Rotation::Rope(rope) => self.cos_sin_of(b, value, rope),
            Rotation::Given(input) => CosSin { buffer: b.in_form(input, Form::Plain), first_pair: 0 },
        });
        let gains = heads.gains.map(|gain| gain.map_or(Ptr::default(), |gain| b.placer.table(gain)));
        let as_powers_of_2 = |sinks: &Weight| sinks.row(0).into_iter().map(|sink| sink * LOG2_E).collect();
        let sinks = heads.sinks.map_or(Ptr::default(), |sinks| b.placer.vector(as_powers_of_2(sinks)));
        let layer = b.program.ops()[..value.0].iter().filter(|op| matches!(op, Op::Attention { .. })).count();
        let keys = b.rows_of(stored.map_or(value, |[k, _]| k));
        let cache = match (b.settings.kind, heads.kv) {
            (_, Kv::Target { layer }) => b.settings.target_layers()[layer].cache,
            (Kind::Decoder(caches), _) => caches.layers[layer],
            (Kind::Encoder(items), _) => self.encoder_cache(&shape, b.most_rows(keys) / PAGE_TOKENS + items),
        };

        let rows = b.rows_of(value);
        let to = b.buffer(Form::Planes, rows, shape.heads * layout.key_dim);
        // The kernels reach a query by 32 bits.
        let (count, most) = (b.most_rows(rows), u32::MAX as usize / (2 * shape.heads * layout.key_dim));
        ensure!(
            count <= most,
            "a step or a batch has up to {count} tokens, and the cuda platform takes {most} for this model; lower \
             --max-num-batched-tokens, or the size of pictures"
        );
        let out = b.result(value, Form::Planes);
        let queries = Some(Queries { from: q, to, attended: out });
        let mut rotate = Rotate {
            shape,
            origin: rows.origin,
            queries,
            keys_and_values,
            leads,
            cache,
            gains,
            eps: heads.eps,
            order,
            cos_sin,
        };
        if keys.origin != rows.origin {
            b.push(keys.origin, Step::Rotate(Rotate { origin: keys.origin, queries: None, ..rotate }));
            rotate.keys_and_values = None;
        }
        b.push(value, Step::Rotate(rotate));
        b.push(
            value,
            Step::Attend(Attend { shape, layer, cache, keys: keys.origin, order, sinks, queries: to, q_lead, out }),
        );
        Ok(())
    }

    fn cos_sin_of(&mut self, b: &mut Builder, value: Value, rope: &Arc<Rope>) -> CosSin {
        if !self.ropes.contains(rope) {
            self.ropes.push(rope.clone());
            let rows = b.most_rows(b.rows_of(value));
            let buffer = &mut b.buffers[self.cos_sin.0];
            buffer.width += 2 * rope.frequencies.len();
            buffer.bytes = Form::Plain.bytes(rows, buffer.width);
        }
        let first_pair =
            self.ropes.iter().take_while(|other| *other != rope).map(|other| other.frequencies.len()).sum();
        CosSin { buffer: self.cos_sin, first_pair }
    }

    /// A page must hold only finite values, so layers share pages only if they lay them out alike.
    fn encoder_cache(&mut self, shape: &Attention, pages: usize) -> LayerCache {
        let part = self.encoder_parts.iter().position(|(other, _)| other == shape).unwrap_or_else(|| {
            self.encoder_parts.push((*shape, 0));
            self.encoder_parts.len() - 1
        });
        self.encoder_parts[part].1 = pages.max(self.encoder_parts[part].1);
        LayerCache { group: 0, part }
    }
}

fn by_matmuls(b: &mut Builder, value: Value, heads: &Heads) {
    let Kv::Pair { k, v } = heads.kv else { unreachable!("`is_by_matmuls` asks for a pair") };
    let qkv = [heads.q, k, v].map(|input| b.in_form(input, Form::Planes));
    let rows = b.rows_of(value);
    let [keys, width] = [b.most_rows(rows), heads.shape.head_dim].map(|size| size.next_multiple_of(PLANE_CHANNELS));
    let weights = [(); 2].map(|()| b.buffer_of(Form::Planes, rows, width, keys));
    let [scores, shares] = [Form::Plain, Form::Planes].map(|form| b.buffer_of(form, rows, keys, keys.min(QUERY_BAND)));
    let out = b.result(value, Form::Planes);
    b.push(value, Step::WideAttention(WideAttention { qkv, scale: heads.shape.scale, weights, scores, shares, out }));
}
