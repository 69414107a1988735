//! Divides one device's memory among its stages.

#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// With the smallest KV pool that will do.
    pub bytes: u64,
    /// It has a pool, which can use more.
    pub grows: bool,
}

/// The bytes for each stage, none of which needs more than the budget. A pool leaves space for as many of the other stages
/// as fit beside it, the smallest first. The pools among them share the rest evenly, and grow no further than that.
pub fn divide(needs: &[Need], budget: u64) -> Vec<u64> {
    let mut smallest_first: Vec<usize> = (0..needs.len()).collect();
    smallest_first.sort_by_key(|&index| needs[index].bytes);
    let mut growth: Vec<u64> = needs.iter().map(|need| if need.grows { u64::MAX } else { 0 }).collect();
    for (index, need) in needs.iter().enumerate().filter(|(_, need)| need.grows) {
        let mut spare = budget - need.bytes;
        let mut pools = vec![index];
        for &other in smallest_first.iter().filter(|&&other| other != index) {
            let Some(left) = spare.checked_sub(needs[other].bytes) else { break };
            spare = left;
            if needs[other].grows {
                pools.push(other);
            }
        }
        for &pool in &pools {
            growth[pool] = growth[pool].min(spare / pools.len() as u64);
        }
    }
    needs.iter().zip(growth).map(|(need, extra)| need.bytes + extra).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(needs: [(u64, bool); 4], budget: u64) -> Vec<u64> {
        divide(&needs.map(|(bytes, grows)| Need { bytes, grows }), budget)
    }

    #[test]
    fn pools_share_what_the_other_stages_leave() {
        assert_eq!(shares([(10, true), (5, false), (20, true), (25, false)], 100), [30, 5, 40, 25]);
    }

    #[test]
    fn a_stage_that_cannot_fit_beside_a_pool_takes_nothing_from_it() {
        assert_eq!(shares([(30, true), (5, false), (90, false), (80, true)], 100), [95, 5, 90, 95]);
    }

    #[test]
    fn two_pools_that_fit_together_still_do_when_they_have_grown() {
        assert_eq!(shares([(10, true), (170, true), (140, false), (0, false)], 210), [25, 185, 140, 0]);
    }
}
