//! Who drafts for each decode, and how many: whatever raises the step's expected tokens for its time the most.

use tokmill_program::{BlockShape, Drafting, Program};
use tokmill_runtime::drafts::Drafter;
use tokmill_runtime::{Cost, Draft, Verdict};

/// Drafts must promise this much more, since the costs are estimates.
const MARGIN: f32 = 1.03;
/// The weight of each guess in an acceptance rate. More follows a change of text sooner; less allows longer drafts.
const SMOOTHING: f32 = 1.0 / 8.0;
/// Those that a sequence starts with.
const INITIAL_RATES: Rates = Rates { lookup: 0.3, model: 0.7 };
/// An idle draft model or head shows nothing, so each step brings its rate this much closer to the start, until it is tried.
const FORGETTING: f32 = 1.0 / 128.0;
/// The weight of each guess in the rate of all sequences together.
const COMMON_SMOOTHING: f32 = 1.0 / 32.0;

#[derive(Clone, Copy, Debug)]
pub struct Speculation {
    /// The most drafts in a span.
    pub most: usize,
    pub target: Cost,
    /// A pass of a draft model, or of a head's decoder. `None` for a lookup alone, which is free.
    pub model: Option<Cost>,
    /// Present if that is a head's. There is then a lookup too.
    pub head: Option<HeadPlan>,
}

#[derive(Clone, Copy, Debug)]
pub struct HeadPlan {
    pub block: Option<BlockShape>,
    /// Of the positions that it catches up on. `None` if it has no cache.
    pub catch_up: Option<Cost>,
}

/// The chance that a draft is accepted, if those before it were.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rates {
    lookup: f32,
    /// Of a draft model or a head.
    model: f32,
}

impl Default for Rates {
    fn default() -> Self {
        INITIAL_RATES
    }
}

/// The rate of a draft model or a head over all sequences. To try one costs each sequence a pass over its prompt, so
/// under load they learn from each other that it is not worth that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CommonRate(f32);

impl Default for CommonRate {
    fn default() -> Self {
        Self(INITIAL_RATES.model)
    }
}

impl CommonRate {
    /// Once in each step.
    pub fn forget(&mut self) {
        self.0 = forgotten(self.0);
    }
}

fn forgotten(rate: f32) -> f32 {
    rate + (INITIAL_RATES.model - rate) * FORGETTING
}

fn smoothed(rate: f32, smoothing: f32, hits: usize, missed: bool) -> f32 {
    let after_hits = 1.0 - (1.0 - rate) * (1.0 - smoothing).powi(hits as i32);
    if missed { after_hits * (1.0 - smoothing) } else { after_hits }
}

/// Who drafts for a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Lookup,
    Model,
    Head { has_cache: bool },
}

/// A decode that could take drafts.
pub(crate) struct Candidate {
    pub source: Source,
    pub rate: f32,
    pub most: usize,
}

impl Speculation {
    /// `cost` gives that of each of the drafter's programs.
    pub fn new(most: usize, target: Cost, drafter: &Drafter, cost: impl Fn(&Program) -> Cost) -> Self {
        let Some(head) = drafter.head() else {
            return Self { most, target, model: drafter.model().map(cost), head: None };
        };
        let catch_up = match &head.drafting {
            _ if head.reads_target_cache() => None,
            Drafting::Chain { .. } => Some(cost(&head.decoder.before_select())),
            Drafting::Block { context, .. } => Some(cost(context)),
        };
        Self { most, target, model: Some(cost(&head.decoder)), head: Some(HeadPlan { block: head.block(), catch_up }) }
    }

    /// The source that is not the lookup, if there is one.
    pub(crate) fn learned_source(&self) -> Option<Source> {
        let head = self.head.map(|head| Source::Head { has_cache: head.catch_up.is_some() });
        head.or(self.model.map(|_| Source::Model))
    }

    pub(crate) fn next_rates(&self, rates: Rates, draft: Draft, verdict: Verdict) -> Rates {
        let Verdict { drafted, accepted, foreseen } = verdict;
        let next = |rate, hits, missed| smoothed(rate, SMOOTHING, hits, missed);
        let idle =
            Rates { lookup: next(rates.lookup, usize::from(foreseen), !foreseen), model: forgotten(rates.model) };
        if drafted == 0 {
            idle
        } else if self.is_learned(draft) {
            Rates { model: next(rates.model, accepted, accepted < drafted), ..idle }
        } else {
            Rates { lookup: next(rates.lookup, accepted, accepted < drafted), ..idle }
        }
    }

    fn is_learned(&self, draft: Draft) -> bool {
        draft.by_head || self.learned_source() == Some(Source::Model)
    }

    pub(crate) fn next_common_rate(&self, common: CommonRate, draft: Draft, verdict: Verdict) -> CommonRate {
        let Verdict { drafted, accepted, .. } = verdict;
        let next = CommonRate(smoothed(common.0, COMMON_SMOOTHING, accepted, accepted < drafted));
        if self.is_learned(draft) { next } else { common }
    }

    /// Whether a sequence may have a draft model or a head: if that has done well for it, or if at the common rate it
    /// would make a step of `tokens` faster for all its `decodes`.
    pub(crate) fn is_promising(&self, rates: Rates, common: CommonRate, [decodes, tokens]: [usize; 2]) -> bool {
        let time = self.target.of(tokens + decodes) + self.with_round(Passes::default(), decodes).time;
        let speed = (tokens as f32 + decodes as f32 * common.0) / time;
        rates.model > INITIAL_RATES.model
            || common.0 >= INITIAL_RATES.model
            || speed > tokens as f32 / self.target.of(tokens)
    }

    /// Whether a draft model or a head can earn back computing `behind` positions within the `left` that a sequence may draw.
    pub(crate) fn repays(&self, behind: usize, left: usize) -> bool {
        let catch_up = self.head.map_or(self.model, |head| head.catch_up);
        catch_up.is_none_or(|cost| cost.of(behind) < self.target.of(1) * left as f32 / 4.0)
    }

    /// A decode with room for `most` drafts, as one of `decodes` in a step of `tokens`. Beside a head, its source is the
    /// one that would make the step faster if all decodes were like it. `is_ready` is whether a model or a head may draft.
    pub(crate) fn candidate(
        &self,
        rates: Rates,
        most: usize,
        is_ready: bool,
        [decodes, tokens]: [usize; 2],
    ) -> Candidate {
        let lookup = Candidate { source: Source::Lookup, rate: rates.lookup, most };
        let Some(source) = self.learned_source() else { return lookup };
        let in_block = self.head.and_then(|head| head.block).map_or(most, |block| block.most_drafts());
        let learned = Candidate { source, rate: rates.model, most: if is_ready { most.min(in_block) } else { 0 } };
        let speed = |candidate: &Candidate| {
            let mut passes = Passes::default();
            let mut expected = tokens as f32;
            let with_drafts = |drafts: usize| {
                expected += decodes as f32 * candidate.rate.powi(drafts as i32);
                passes = self.with_round(passes, if candidate.source == Source::Lookup { 0 } else { decodes });
                expected / (self.target.of(tokens + decodes * drafts) + passes.time)
            };
            (1..=candidate.most.min(self.most)).map(with_drafts).fold(0.0, f32::max)
        };
        if source == Source::Model || speed(&learned) > speed(&lookup) { learned } else { lookup }
    }

    /// The passes once a model or a head has made one more draft for each of `count` decodes.
    fn with_round(&self, passes: Passes, count: usize) -> Passes {
        let Some(model) = self.model.filter(|_| count > 0) else { return passes };
        let Some(block) = self.head.and_then(|head| head.block) else {
            return Passes { time: passes.time + model.of(count), ..passes };
        };
        let positions = if passes.positions == 0 { count * block.positions(1) } else { passes.positions + count };
        Passes { time: model.of(positions), positions }
    }

    /// Each candidate's drafts, in a step that has `tokens` already and room for `room` more.
    pub(crate) fn lengths(&self, candidates: &[Candidate], tokens: usize, room: usize) -> Vec<usize> {
        let mut lengths = vec![0; candidates.len()];
        let mut open: Vec<usize> = (0..candidates.len()).collect();
        open.sort_by(|&a, &b| candidates[b].rate.total_cmp(&candidates[a].rate));
        let mut drafts = 0;
        let mut expected = tokens as f32;
        let mut passes = Passes::default();
        let plain = expected / self.target.of(tokens);
        let mut best = plain;
        // Each round gives one more draft to the likeliest candidates of the round before.
        for round in 1..=self.most {
            open.retain(|&index| candidates[index].most >= round);
            let mut granted = 0;
            let mut with_more = expected;
            let mut learned = 0;
            let earlier_passes = passes;
            for (count, &index) in (1..=room - drafts).zip(&open) {
                with_more += candidates[index].rate.powi(round as i32);
                learned += usize::from(candidates[index].source != Source::Lookup);
                let with_round = self.with_round(earlier_passes, learned);
                let speed = with_more / (self.target.of(tokens + drafts + count) + with_round.time);
                if speed > best {
                    granted = count;
                    best = speed;
                    expected = with_more;
                    passes = with_round;
                }
            }
            open.truncate(granted);
            for &index in &open {
                lengths[index] = round;
            }
            drafts += granted;
        }
        if best < plain * MARGIN {
            lengths.fill(0);
        }
        lengths
    }
}

/// What a step's drafts take of a model or a head.
#[derive(Clone, Copy, Default)]
struct Passes {
    time: f32,
    /// In the one pass of all blocks.
    positions: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dense(weights: f32, break_even: f32) -> Cost {
        Cost { common: weights, experts: 0.0, routed: 0.0, break_even }
    }

    /// The drafts of each of `rows` equal decodes.
    fn granted(target: Cost, model: Option<Cost>, rows: usize, rate: f32) -> usize {
        let speculation = Speculation { most: 8, target, model, head: None };
        chosen(speculation, rows, Rates { lookup: rate, model: rate }).1
    }

    fn chosen(speculation: Speculation, rows: usize, rates: Rates) -> (Source, usize) {
        let candidates: Vec<_> = (0..rows).map(|_| speculation.candidate(rates, 99, true, [rows; 2])).collect();
        (candidates[0].source, speculation.lengths(&candidates, rows, 9999)[0])
    }

    const HEAD: Source = Source::Head { has_cache: true };

    /// Its decoder is a fifth of the target.
    fn with_head(block: Option<BlockShape>) -> Speculation {
        let head = HeadPlan { block, catch_up: Some(dense(0.03, 250.0)) };
        Speculation { most: 16, target: dense(1.0, 250.0), model: Some(dense(0.2, 250.0)), head: Some(head) }
    }

    #[test]
    fn a_decode_gets_the_head_the_lookup_or_nothing_by_their_rates() {
        let choose = |lookup, model| chosen(with_head(None), 1, Rates { lookup, model });
        assert_eq!(choose(0.1, 0.7), (HEAD, 3));
        assert_eq!(choose(0.6, 0.7).0, Source::Lookup, "the lookup is free");
        assert_eq!(choose(0.01, 0.1).1, 0);
        let unready = with_head(None).candidate(Rates { lookup: 0.1, model: 0.9 }, 99, false, [1, 1]);
        assert_eq!(unready.source, Source::Lookup);
    }

    #[test]
    fn a_block_takes_one_pass_so_it_is_longer_than_a_chain_up_to_its_size() {
        let block = |size| Some(BlockShape { mask: 0, size, predicts_next: false });
        let drafts = |block| chosen(with_head(block), 1, Rates { lookup: 0.0, model: 0.7 }).1;
        assert_eq!([None, block(16), block(6)].map(drafts), [3, 12, 5]);
    }

    #[test]
    fn a_useless_head_takes_under_three_percent_of_the_estimated_time() {
        let speculation = with_head(None);
        let mut rates = Rates::default();
        let mut time = 0.0;
        for _ in 0..4000 {
            let (source, tokens) = chosen(speculation, 1, rates);
            let draft = Draft { tokens, by_head: source == HEAD, ..Draft::default() };
            time += speculation.target.of(1 + tokens) + if draft.by_head { 0.2 * tokens as f32 } else { 0.0 };
            rates = speculation.next_rates(rates, draft, Verdict { drafted: tokens, ..Verdict::default() });
        }
        let share = time / (4000.0 * speculation.target.of(1)) - 1.0;
        assert!(share > 0.0 && share < 0.03, "{share}");
    }

    #[test]
    fn a_crowd_learns_from_a_few_sequences_that_a_head_is_useless() {
        let speculation = Speculation { model: Some(dense(0.05, 250.0)), ..with_head(None) };
        let (draft, mut common) = (Draft { tokens: 1, by_head: true, ..Draft::default() }, CommonRate::default());
        let mut tries = 0;
        for _ in 0..2000 {
            common.forget();
            if speculation.is_promising(Rates::default(), common, [256; 2]) {
                tries += 1;
                common = speculation.next_common_rate(common, draft, Verdict { drafted: 1, ..Verdict::default() });
            }
        }
        assert!((20..200).contains(&tries), "{tries}");
        assert!(speculation.is_promising(Rates::default(), common, [1; 2]), "a lone request risks little");
        assert!(speculation.is_promising(Rates { lookup: 0.0, model: 0.9 }, CommonRate(0.0), [256; 2]));
    }

    #[test]
    fn drafts_shrink_to_none_as_acceptance_falls_or_the_load_rises() {
        assert_eq!([0.95, 0.6, 0.3, 0.1].map(|rate| granted(dense(1.0, 8.0), None, 1, rate)), [8, 3, 1, 0]);
        assert_eq!([1, 16, 128, 512].map(|rows| granted(dense(1.0, 250.0), None, rows, 0.65)), [8, 4, 2, 0]);
    }

    #[test]
    fn a_costly_drafter_or_a_mixture_of_experts_gets_fewer() {
        let target = dense(1.0, 250.0);
        assert_eq!([0.02, 0.2, 0.8].map(|size| granted(target, Some(dense(size, 250.0)), 1, 0.7)), [7, 3, 0]);
        assert_eq!(granted(Cost { experts: 16.0, routed: 1.0 / 16.0, ..target }, None, 1, 0.7), 1);
    }

    #[test]
    fn the_likeliest_candidates_get_the_room_that_there_is() {
        let candidates = [(0.5, 9), (0.9, 2), (0.01, 9), (0.8, 9)].map(|(rate, most)| Candidate {
            source: Source::Lookup,
            rate,
            most,
        });
        let speculation = Speculation { most: 8, target: dense(1.0, 250.0), model: None, head: None };
        assert_eq!(speculation.lengths(&candidates, 4, 7), [2, 2, 0, 3]);
    }

    #[test]
    fn an_idle_model_is_tried_again_and_an_idle_lookup_keeps_learning() {
        let after = |foreseen| {
            let verdict = Verdict { foreseen, ..Verdict::default() };
            let next = |rates, _| with_head(None).next_rates(rates, Draft::default(), verdict);
            (0..200).fold(Rates { lookup: 0.1, model: 0.1 }, next)
        };
        assert!(after(false).model > 0.5 && after(false).lookup < 0.01);
        assert!(after(true).lookup > 0.99);
    }
}
