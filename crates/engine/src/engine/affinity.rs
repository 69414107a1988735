//! Chooses a prompt's replica: the one that has had its opening, unless that is much busier than another.

use std::collections::HashSet;
use std::mem::take;

/// How many more open choices than the idlest a replica may have, and still get a prompt for the sake of its cache: this
/// many, and a quarter of the idlest one's. More computes fewer prompts twice; fewer keeps the load more even.
const SLACK: usize = 4;
/// The load of a replica that would refuse the prompt. It is chosen only if all are full.
pub(super) const FULL: usize = usize::MAX;

/// It remembers where prompts went, and not what the caches hold. So a guess may be wrong, which costs only time.
pub(super) struct Affinity {
    /// For each replica, the hashes of the pages that went there lately, and of those before.
    sent: Vec<[HashSet<u64>; 2]>,
    /// The most in one of those sets.
    capacity: usize,
    /// Of replicas that are equally good, the next in turn gets the prompt.
    turn: usize,
}

impl Affinity {
    /// Each replica's pool holds so many pages.
    pub fn new(replicas: usize, pages: usize) -> Self {
        Self { sent: vec![Default::default(); replicas], capacity: pages, turn: 0 }
    }

    /// `pages` are the hashes of the prompt's, and `loads` the open choices of each replica, or [`FULL`].
    pub fn choose(&mut self, pages: &[u64], loads: &[usize]) -> usize {
        let least = loads.iter().copied().min().unwrap_or(0);
        let merit = |replica: usize| {
            let has = |page: &&u64| self.sent[replica].iter().any(|set| set.contains(page));
            let known = pages.iter().take_while(has).count();
            // Nearly all prompts share the start of a template, which is not worth a wait.
            let counts = 2 * known >= pages.len() && loads[replica] - least <= SLACK + least / 4;
            if counts { known } else { 0 }
        };
        let in_turn = (0..loads.len()).map(|offset| (self.turn + offset) % loads.len());
        let chosen = in_turn.min_by_key(|&it| (std::cmp::Reverse(merit(it)), loads[it])).expect("there is a replica");
        if merit(chosen) == 0 {
            self.turn = chosen + 1;
        }

        let [newer, older] = &mut self.sent[chosen];
        if newer.len() + pages.len() > self.capacity {
            *older = take(newer);
        }
        newer.extend(pages);
        chosen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(hashes: std::ops::Range<u64>) -> Vec<u64> {
        hashes.collect()
    }

    #[test]
    fn a_conversation_stays_with_its_replica_until_that_is_much_busier() {
        let mut affinity = Affinity::new(3, 100);
        assert_eq!([0, 100, 200].map(|first| affinity.choose(&pages(first..first + 8), &[0; 3])), [0, 1, 2]);
        assert_eq!(affinity.choose(&pages(100..112), &[0, 4, 0]), 1);
        assert_eq!(affinity.choose(&pages(100..114), &[1, 5, 0]), 2);
    }

    #[test]
    fn a_full_replica_gets_no_prompt_while_another_has_room() {
        let mut affinity = Affinity::new(2, 100);
        assert_eq!(affinity.choose(&pages(0..8), &[0, 0]), 0);
        assert_eq!(affinity.choose(&pages(0..8), &[FULL, FULL]), 0);
        assert_eq!(affinity.choose(&pages(0..8), &[FULL, 9]), 1);
    }

    #[test]
    fn a_short_common_opening_does_not_outweigh_the_load() {
        let mut affinity = Affinity::new(2, 100);
        assert_eq!(affinity.choose(&[1, 2, 3, 4], &[0, 0]), 0);
        assert_eq!(affinity.choose(&[1, 7, 8, 9], &[1, 0]), 1);
    }

    #[test]
    fn pages_that_a_pool_cannot_still_hold_are_forgotten() {
        let mut affinity = Affinity::new(2, 8);
        for first in [0, 100, 200] {
            assert_eq!(affinity.choose(&pages(first..first + 8), &[0, 1]), 0);
        }
        assert_eq!([200, 0].map(|first| affinity.choose(&pages(first..first + 8), &[1, 0])), [0, 1]);
    }
}
