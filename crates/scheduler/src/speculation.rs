//! How many drafts each decode gets: as many as raise the step's expected tokens for its time.

use tokmill_runtime::{Cost, Verdict};

/// Drafts must promise this much more, since the costs are estimates.
const MARGIN: f32 = 1.03;
/// The weight of each guess in an acceptance rate. More follows a change of text sooner; less allows longer drafts.
const SMOOTHING: f32 = 1.0 / 8.0;
/// The rate that a sequence starts with, for a lookup and for a model.
const INITIAL_RATES: [f32; 2] = [0.3, 0.7];
/// An idle draft model shows nothing, so each step brings its rate this much closer to the start, until it is tried.
const FORGETTING: f32 = 1.0 / 128.0;

#[derive(Clone, Copy, Debug)]
pub struct Speculation {
    /// The most drafts in a span.
    pub most: usize,
    pub target: Cost,
    /// `None` for a lookup, which is free.
    pub model: Option<Cost>,
}

/// A decode that could take drafts.
pub(crate) struct Candidate {
    /// The chance that a draft is accepted, if those before it were.
    pub rate: f32,
    pub most: usize,
}

impl Speculation {
    pub(crate) fn initial_rate(&self) -> f32 {
        INITIAL_RATES[usize::from(self.model.is_some())]
    }

    pub(crate) fn next_rate(&self, rate: f32, Verdict { drafted, accepted, foreseen, .. }: Verdict) -> f32 {
        let (hits, missed) = match drafted {
            0 if self.model.is_some() => return rate + (self.initial_rate() - rate) * FORGETTING,
            0 => (usize::from(foreseen), !foreseen),
            _ => (accepted, accepted < drafted),
        };
        let after_hits = 1.0 - (1.0 - rate) * (1.0 - SMOOTHING).powi(hits as i32);
        if missed { after_hits * (1.0 - SMOOTHING) } else { after_hits }
    }

    /// Whether a draft model can earn back computing `behind` positions within the `left` that a sequence may draw.
    pub(crate) fn repays(&self, behind: usize, left: usize) -> bool {
        self.model.is_some_and(|model| model.of(behind) < self.target.of(1) * left as f32 / 4.0)
    }

    /// Each candidate's drafts, in a step that has `tokens` already and room for `room` more.
    pub(crate) fn lengths(&self, candidates: &[Candidate], tokens: usize, room: usize) -> Vec<usize> {
        let mut lengths = vec![0; candidates.len()];
        let mut open: Vec<usize> = (0..candidates.len()).collect();
        open.sort_by(|&a, &b| candidates[b].rate.total_cmp(&candidates[a].rate));
        let mut drafts = 0;
        let mut expected = tokens as f32;
        let mut drafting_time = 0.0;
        let plain = expected / self.target.of(tokens);
        let mut best = plain;
        // Each round gives one more draft to the likeliest candidates of the round before, and is one pass of a model.
        for round in 1..=self.most {
            open.retain(|&index| candidates[index].most >= round);
            let mut granted = 0;
            let mut with_more = expected;
            let earlier_passes = drafting_time;
            for (count, &index) in (1..=room - drafts).zip(&open) {
                with_more += candidates[index].rate.powi(round as i32);
                let passes = earlier_passes + self.model.map_or(0.0, |model| model.of(count));
                let speed = with_more / (self.target.of(tokens + drafts + count) + passes);
                if speed > best {
                    granted = count;
                    best = speed;
                    expected = with_more;
                    drafting_time = passes;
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

#[cfg(test)]
mod tests {
    use super::*;

    fn dense(weights: f32, break_even: f32) -> Cost {
        Cost { common: weights, experts: 0.0, routed: 0.0, break_even }
    }

    /// The drafts of each of `rows` equal decodes.
    fn granted(target: Cost, model: Option<Cost>, rows: usize, rate: f32) -> usize {
        let candidates: Vec<_> = (0..rows).map(|_| Candidate { rate, most: 99 }).collect();
        Speculation { most: 8, target, model }.lengths(&candidates, rows, 9999)[0]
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
        let candidates = [(0.5, 9), (0.9, 2), (0.01, 9), (0.8, 9)].map(|(rate, most)| Candidate { rate, most });
        let speculation = Speculation { most: 8, target: dense(1.0, 250.0), model: None };
        assert_eq!(speculation.lengths(&candidates, 4, 7), [2, 2, 0, 3]);
    }

    #[test]
    fn an_idle_model_is_tried_again_and_an_idle_lookup_keeps_learning() {
        let (target, idle) = (dense(1.0, 8.0), Verdict::default());
        let after = |model, verdict| {
            (0..200).fold(0.1, |rate, _| Speculation { most: 8, target, model }.next_rate(rate, verdict))
        };
        assert!(after(Some(target), idle) > 0.5 && after(None, idle) < 0.01);
        assert!(after(None, Verdict { foreseen: true, ..idle }) > 0.99);
    }
}
