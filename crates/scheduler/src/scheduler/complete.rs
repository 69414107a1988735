//! Takes a step's results: tokens, the verdicts on drafts, and NaNs.

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::{Draft, Pick, Verdict};

use super::events::{End, Event};
use super::{Scheduler, SpanInFlight};
use crate::cache::Place;
use crate::sequence::SequenceId;

impl Scheduler {
    /// Takes the results of the oldest step in flight.
    pub fn complete(&mut self, picks: Vec<Pick>, verdicts: Vec<Verdict>) {
        let mut picks = picks.into_iter();
        let mut verdicts = verdicts.into_iter();
        let spans = self.in_flight.pop_front().expect("a step is in flight");
        if self.in_flight.is_empty() {
            self.release_snapshots();
        }
        for SpanInFlight { mut owner, picks: mut count, drafts } in spans {
            if let Some(planned) = drafts {
                let verdict = verdicts.next().expect("the runner returns every verdict");
                count = 1 + verdict.accepted;
                if let Some(id) = owner {
                    self.settle_drafts(id, planned, verdict);
                }
            }
            for _ in 0..count {
                let pick = picks.next().expect("the runner returns every pick");
                match owner {
                    None => {}
                    Some(id) if pick.corrupted => {
                        self.recover_from_nan(id);
                        owner = None;
                    }
                    Some(id) => self.accept(id, pick),
                }
            }
        }
    }

    fn settle_drafts(&mut self, id: SequenceId, planned: Draft, verdict: Verdict) {
        let (Some(run), Some(speculation)) = (self.running.get_mut(&id), self.speculation) else { return };
        run.settle_drafts(planned.tokens, verdict.accepted);
        run.sequence.acceptance = speculation.next_rates(run.sequence.acceptance, planned, verdict);
        self.common_rate = speculation.next_common_rate(self.common_rate, planned, verdict);
        if verdict.drafted > 0 {
            self.events.push((id, Event::Verified { drafted: verdict.drafted, accepted: verdict.accepted }));
        }
    }

    /// Drops a sequence's pages from the cache. It fails, unless the NaN may have come from a page that another wrote.
    fn recover_from_nan(&mut self, id: SequenceId) {
        let groups = self.groups.count() + self.groups.state().snapshot;
        let Some(sequence) = self.sequence_mut(id) else { return };
        let places = (0..sequence.whole_pages()).flat_map(|index| (0..groups).map(move |group| Place { group, index }));
        let keys: Vec<_> = places.map(|place| sequence.key(place)).collect();
        let used_cache = sequence.used_cache;
        sequence.may_use_cache = false;
        for key in &keys {
            self.pool.forget(key);
            self.host_tier.forget(key);
        }
        if used_cache {
            self.drop_picks_in_flight(id);
            self.preempt(id);
        } else {
            self.end(id, Event::Ended(End::Corrupted));
        }
    }

    fn accept(&mut self, id: SequenceId, pick: Pick) {
        // The step in flight takes a recurrent state past the last token, so its snapshot needs that token's key.
        let keeps_last_token = self.groups.is_recurrent();
        // Picks are dropped if they were planned before the sequence ended.
        let running = self.running.get_mut(&id).map(|run| &mut run.sequence);
        let Some(sequence) = running.or_else(|| self.waiting.get_mut(&id)) else { return };
        let position = sequence.next_pick;
        let prompt_len = sequence.job.prompt_len();
        sequence.next_pick += 1;
        let capped = (sequence.next_pick == sequence.job.max_len()).then_some(End::LengthCapped);
        if position < prompt_len {
            let scores = sequence.push_score(pick.logprobs.unwrap_or_default(), &mut self.scores);
            self.events.extend(scores.map(|scores| (id, Event::Scored(scores))));
            if let Some(end) = capped {
                self.end(id, Event::Ended(end));
            }
            return;
        }

        let is_stop_token = sequence.job.stop_tokens.binary_search(&pick.token).is_ok();
        let end = if is_stop_token { Some(End::Stopped) } else { capped };
        if position == sequence.known() && (end.is_none() || keeps_last_token) {
            sequence.push(pick.token);
        }
        let has_filled_page = sequence.known().is_multiple_of(PAGE_TOKENS);
        let starts_lease = sequence.job.lends && id.choice == 0 && position == prompt_len;
        if starts_lease && let Some(run) = self.running.get(&id) {
            self.host_tier.lease(id.request, run.prompt_pages(&self.groups, &self.pool), &mut self.pool);
        }
        if has_filled_page && let Some(run) = self.running.get_mut(&id) {
            run.publish(&self.groups, &mut self.pool);
        }
        if end.is_some() {
            self.cancel(id);
        }
        self.events.push((id, Event::Drawn(pick, end)));
    }

    fn end(&mut self, id: SequenceId, event: Event) {
        self.cancel(id);
        self.events.push((id, event));
    }
}
