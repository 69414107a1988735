//! Divides one device's memory among its stages.

#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// With the smallest KV pool that will do.
    pub bytes: u64,
    /// It has a pool, which can use more.
    pub grows: bool,
}

/// The bytes for each stage, none of which needs more than the budget. A pool leaves room for as many of the other stages
/// as fit beside it, the smallest first, and shares the rest evenly with those that have pools too.
pub fn divide(needs: &[Need], budget: u64) -> Vec<u64> {
    let mut order: Vec<usize> = (0..needs.len()).collect();
    order.sort_by_key(|&index| needs[index].bytes);
    let share = |(index, need): (usize, &Need)| {
        let (mut spare, mut pools) = (budget - need.bytes, 1);
        for other in order.iter().filter(|&&other| other != index).map(|&other| needs[other]) {
            let Some(left) = spare.checked_sub(other.bytes) else { break };
            (spare, pools) = (left, pools + u64::from(other.grows));
        }
        need.bytes + if need.grows { spare / pools } else { 0 }
    };
    needs.iter().enumerate().map(share).collect()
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
}
