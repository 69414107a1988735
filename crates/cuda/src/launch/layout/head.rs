//! Gives a draft head's programs their addresses.

use anyhow::Result;
use tokmill_program::{Caches, Drafting, Head, PAGE_TOKENS, Program, Value, Vocabulary};
use tokmill_runtime::Options;
use tokmill_runtime::head::Keys;

use super::{Ranges, settings};
use crate::abi::{HeadStates, Kv, Ptr, SpreadArgs};
use crate::launch::decoder::{Decoder, Projection};
use crate::launch::experts::RouteRecord;
use crate::launch::head::{Block, DraftHead};
use crate::launch::scratch::{Needs, Scratch};
use crate::lower::{Form, OfHead, Plan, Settings};

impl HeadStates {
    /// With the bytes that a page has in it.
    pub fn array(&self) -> (Ptr<u8>, usize) {
        (Ptr::new(self.values.0), PAGE_TOKENS * self.width as usize * size_of::<u16>())
    }
}

/// `options` are the target's.
fn own_options(options: &Options) -> Options {
    Options { weights: options.weights, ..options.of_drafter() }
}

impl Ranges {
    /// It reads the copies of the `target`'s plan.
    pub(super) fn projection(&mut self, head: &Head, target: &Plan, options: &Options) -> Result<Projection> {
        let mut plan = self.cacheless_plan(&head.projection, &own_options(options), Vec::new())?;
        for (input, &tap) in plan.inputs.iter().zip(&target.copies) {
            plan.buffers[input.0].address = target[tap].address;
        }
        let width = head.state_width();
        let states = HeadStates { values: self.pool.take(self.pages * PAGE_TOKENS * width), width: width as u32 };
        Ok(Projection { plan, states })
    }

    /// `options` are the target's.
    pub(super) fn head(&mut self, head: &Head, target: (&Program, &Decoder), options: &Options) -> Result<DraftHead> {
        let options = &own_options(options);
        let decoder = self.head_decoder(head, target, options)?;
        let mut block = None;
        if let Drafting::Block { shape, context, kv, bias } = &head.drafting {
            let copies = kv.concat().into_iter().map(|value| (value, Form::Planes)).collect();
            let context = self.cacheless_plan(context, options, copies)?;
            let bias = bias.as_ref().map(|bias| self.cacheless_plan(bias, options, Vec::new())).transpose()?;
            block = Some(Block { shape: *shape, context, bias });
        }
        let states = target.1.projection.as_ref().expect("a head's target has its projection").states;
        Ok(DraftHead { decoder, block, states, spread: self.vocabulary(head, options.vocab) })
    }

    fn head_decoder(&mut self, head: &Head, target: (&Program, &Decoder), options: &Options) -> Result<Decoder> {
        let (of_target, target) = target;
        let reads_target = head.reads_target_cache();
        let program = &head.decoder;
        let (mut copies, keys) = match head.drafting {
            Drafting::Chain { state } if reads_target => (vec![(state, Form::Plain)], Keys::Earlier),
            Drafting::Chain { state } => (vec![(state, Form::Plain)], Keys::AfterFirst),
            Drafting::Block { .. } => (Vec::new(), Keys::WholeSpan),
        };
        if let Vocabulary::Clusters { scores, .. } = head.vocabulary {
            copies.push((scores, Form::Plain));
        }
        let caches = if reads_target { target.caches.clone() } else { options.caches(program) };
        let of_head =
            OfHead { keys, table: of_target.table().zip(target.plan.table()), layers: target.plan.attentions() };
        let own = Settings { copies, of_head: Some(of_head), ..settings(program, options, &caches, self.target) };
        let plan = self.head_plan(program, own)?;

        let needs = Needs {
            tables: target.scratch.step.rows,
            groups: caches.groups.len(),
            sparse_shape: None,
            embedding_width: 0,
            embedding_parts: 0,
            projection_steps: 0,
            sampler: Some(target.scratch.sampler),
        };
        let mut scratch = Scratch::lay_out(&plan, options, needs, &mut self.scratch);
        scratch.sampler.are_drafts = true.into();
        let part = |shape| Kv {
            data: self.pool.take(self.pages * plan.head_layout(shape).page_bytes()),
            heads: shape.kv_heads as u32,
        };
        let kv = if reads_target { target.kv.clone() } else { caches.parts.iter().map(part).collect() };
        Ok(Decoder {
            plan,
            projection: None,
            scratch,
            sparse: None,
            states: None,
            caches,
            kv,
            record: RouteRecord::default(),
            arrays: Vec::new(),
            source_len: 0,
            text_start: 0,
        })
    }

    fn cacheless_plan(&mut self, program: &Program, options: &Options, copies: Vec<(Value, Form)>) -> Result<Plan> {
        let caches = Caches::single(&[]);
        self.head_plan(program, Settings { copies, ..settings(program, options, &caches, self.target) })
    }

    fn head_plan(&mut self, program: &Program, settings: Settings) -> Result<Plan> {
        Plan::new(program, &settings, &mut self.head_weights, &mut self.scratch, &mut self.head_transfers)
    }

    /// What `spread` needs to know of a head's tokens.
    fn vocabulary(&mut self, head: &Head, vocab: usize) -> SpreadArgs {
        let mut args = SpreadArgs::default();
        let (tokens, each) = match &head.vocabulary {
            Vocabulary::All => return args,
            Vocabulary::Some(tokens) => (tokens, 1),
            Vocabulary::Clusters { scores, kept, members } => {
                let clusters = head.decoder.width(*scores);
                (args.clusters, args.kept) = (clusters as u32, *kept as u32);
                (members, members.len() / clusters)
            }
        };
        let mut indices = vec![-1.0; vocab];
        for (index, &token) in tokens.iter().enumerate().filter(|&(_, &token)| (token as usize) < vocab) {
            indices[token as usize] = (index / each) as f32;
        }
        args.indices = self.head_weights.device.take(vocab);
        self.head_transfers.vectors.push((args.indices, indices));
        args
    }
}
