//! The launches of a draft head's passes. `tokmill_runtime::head` defines what they compute.

use std::collections::BTreeSet;

use tokmill_program::BlockShape;
use tokmill_runtime::head::Keys;

use super::decoder::{Decoder, Size, StepBatch};
use super::pass::Pass;
use super::scratch::bucket;
use crate::abi::*;
use crate::lower::steps::{Rotate, Step};
use crate::lower::{Matrix, Phase, Plan};

/// A head at its addresses, but for its projection, which is the [target's](Decoder::projection).
pub struct DraftHead {
    /// All passes use its scratch. Its copies are a chain's state, and then any scores of clusters.
    pub decoder: Decoder,
    pub block: Option<Block>,
    pub states: HeadStates,
    /// It has what describes the head's vocabulary.
    pub spread: SpreadArgs,
}

pub struct Block {
    pub shape: BlockShape,
    /// Its copies are each layer's keys and values.
    pub context: Plan,
    pub bias: Option<Plan>,
}

impl DraftHead {
    pub fn reads_target_cache(&self) -> bool {
        self.decoder.plan.keys == Keys::Earlier
    }

    /// Other weights fit it if they are placed like these.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let of_block = self.block.iter().flat_map(|block| [&block.context].into_iter().chain(&block.bias));
        of_block.chain([&self.decoder.plan]).flat_map(|plan| &plan.matrices)
    }

    /// Stores the keys and values of a block's context.
    pub fn context(&self, tokens: usize) -> Vec<Launch> {
        let Some(Block { context, .. }) = &self.block else { return Vec::new() };
        let Decoder { plan, scratch, kv, .. } = &self.decoder;
        let mut pass = self.decoder.untimed_pass(context, Size { tokens, ..Size::default() }, 0);
        pass.place();
        self.load_states(&mut pass, 0, PlainRows::default());
        pass.phase(Phase::Tokens);
        let rotate = |step: &Step| if let Step::Rotate(rotate) = step { Some(*rotate) } else { None };
        let of_layers = plan.steps_of(Phase::Tokens).filter_map(rotate);
        for (layer, &keys_and_values) in of_layers.zip(context.copies.as_chunks().0) {
            // They are normed and rotated already.
            let store = Rotate {
                origin: context[context.inputs[0]].rows.origin,
                queries: None,
                keys_and_values: Some(keys_and_values),
                gains: Default::default(),
                cos_sin: None,
                ..layer
            };
            pass.rotate(&store, kv[layer.cache.part], scratch.places(layer.cache.group), KvPrefetch::default());
        }
        pass.launches
    }

    /// From a pass's spans to the logits of its picks, whose number is a bucket or 0.
    pub fn decode(&self, size: Size, picks: usize) -> Vec<Launch> {
        let plan = &self.decoder.plan;
        let mut pass = self.decoder.untimed_pass(plan, size, picks);
        pass.place();
        pass.divide_work();
        if self.block.is_none() {
            self.load_states(&mut pass, 1, plan[plan.copies[0]].plain_rows());
        }
        pass.phase(Phase::Tokens);
        if picks > 0 {
            pass.phase(Phase::Picks);
        }
        pass.launches
    }

    /// Draws drafts from those logits: a chain's for the same spans, and a block's for spans of their own.
    pub fn draw(&self, picks: usize, guesses: Ptr<u32>, picked: Ptr<Picked>) -> Vec<Launch> {
        let Decoder { plan, scratch, .. } = &self.decoder;
        let bias = self.block.as_ref().and_then(|block| block.bias.as_ref());
        let size = Size { tokens: bucket(picks), ..Size::default() };
        let mut pass = self.decoder.untimed_pass(bias.unwrap_or(plan), size, size.tokens);
        if self.block.is_some() {
            pass.place();
        }
        if bias.is_some() {
            pass.phase(Phase::Tokens);
            pass.phase(Phase::Picks);
        }
        let scores = plan.copies.last().filter(|_| self.spread.clusters > 0);
        let SampleArgs { draws, logits, stride, vocab, .. } = scratch.sampler;
        let args = SpreadArgs {
            stamp: pass.stamp(),
            step: scratch.step,
            draws,
            is_block: self.block.is_some().into(),
            from: plan[plan.output].plain_rows(),
            bias: bias.map_or(PlainRows::default(), |bias| bias[bias.output].plain_rows()),
            cluster_scores: scores.map_or(PlainRows::default(), |&scores| plan[scores].plain_rows()),
            vocab,
            to: PlainRows { values: logits, stride },
            ..self.spread
        };
        let spread = Launch::new(Variant::of("head.cu"), "spread", 0, 1024, args);
        pass.push(Launch { grid: [vocab.div_ceil(SPREAD_LOGITS), picks as u32], ..spread });
        pass.launches.extend(self.decoder.sample(picks, guesses, picked));
        pass.launches
    }

    /// One launch or more of every kernel that the above may need.
    pub fn every_launch(&self) -> impl Iterator<Item = Launch> {
        let buckets = |most: usize| (1..=most).map(bucket).collect::<BTreeSet<_>>().into_iter();
        let decode = move |tokens, picks| Size::each_kind(tokens).flat_map(move |size| self.decode(size, picks));
        let of_tokens = move |tokens| decode(tokens, 0).chain(self.context(tokens));
        let of_picks = move |picks| decode(picks, picks).chain(self.draw(picks, Ptr::default(), Ptr::default()));
        let scratch = &self.decoder.scratch;
        buckets(scratch.tokens).flat_map(of_tokens).chain(buckets(scratch.picks).flat_map(of_picks))
    }

    /// Fills the input of a pass's plan.
    fn load_states(&self, pass: &mut Pass<StepBatch>, lag: u32, carried: PlainRows) {
        let input = pass.plan.inputs[0];
        let (step, to) = (self.decoder.scratch.step, pass.plan[input].plain_rows());
        let args = LoadStatesArgs { stamp: pass.stamp(), step, from: self.states, lag, carried, to };
        pass.push(Launch::new(Variant::of("head.cu"), "load_states", pass.rows(input), 1024, args));
    }
}
