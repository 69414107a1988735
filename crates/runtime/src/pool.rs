//! Decides how many pages the KV pool gets.

use anyhow::{Result, ensure};
use tokmill_program::PAGE_TOKENS;

use crate::Options;

/// What a platform knows when it sizes its pool.
#[derive(Clone, Copy, Debug)]
pub struct PoolBudget {
    /// The device's total bytes and those that may be taken, if it tells.
    pub memory: Option<(u64, u64)>,
    /// Other programs need this memory too, as they do the host's.
    pub is_shared: bool,
    /// Of the weights and the scratch.
    pub fixed_bytes: u64,
    pub page_bytes: u64,
    /// The most pages that the kernels can address.
    pub most_pages: usize,
    /// The cache groups, each of which takes pages of its own.
    pub groups: usize,
    /// What would help a model that does not fit, beside more memory.
    pub remedy: &'static str,
}

impl PoolBudget {
    /// `options.pages` if that is set. Otherwise the pool takes what the memory share leaves. But the prefix cache fills
    /// whatever it is given, so of shared memory it takes a quarter of that, or more if one whole context needs it.
    pub fn pages(&self, options: &Options) -> Result<usize> {
        // A recurrent row resumes from one snapshot, and leaves two in its prompt.
        let state = options.state.working + 3 * options.state.snapshot;
        let one_context = self.groups * options.context.div_ceil(PAGE_TOKENS) + state;
        let mut most = self.most_pages;
        let mut usual = one_context;
        if let Some((total, free)) = self.memory {
            let share = if options.pages.is_some() { 1.0 } else { options.memory_share };
            let allowed = free.min((total as f64 * share) as u64);
            let fitting = (allowed.saturating_sub(self.fixed_bytes) / self.page_bytes.max(1)) as usize;
            ensure!(
                fitting > 0,
                "the model needs {}, but may use {} of the device's {}; raise --gpu-memory-utilization, {}",
                gib(self.fixed_bytes + self.page_bytes),
                gib(allowed),
                gib(total),
                self.remedy
            );
            most = most.min(fitting);
            let all_rows = one_context * options.batching.rows;
            usual = if self.is_shared { (fitting / 4).clamp(one_context, all_rows) } else { fitting };
        }
        let pages = options.pages.unwrap_or(usual.min(most));
        ensure!(pages <= most, "{pages} KV pages do not fit in memory, {most} do; lower --num-gpu-blocks-override");
        Ok(pages)
    }
}

/// A size for messages.
pub fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Batching;

    const BUDGET: PoolBudget = PoolBudget {
        memory: Some((1000, 1000)),
        is_shared: false,
        fixed_bytes: 100,
        page_bytes: 1,
        most_pages: 999,
        groups: 1,
        remedy: "or serve a smaller model",
    };

    /// Half of the memory is allowed, and 8 requests run at once.
    fn pool(budget: PoolBudget, context_pages: usize, pages: Option<usize>) -> Result<usize> {
        let defaults = Options::new(Batching::new(8, 8, 64), context_pages * PAGE_TOKENS, 1);
        budget.pages(&Options { pages, memory_share: 0.5, ..defaults })
    }

    #[test]
    fn the_default_pool_takes_what_is_allowed_free_and_addressable() {
        let budgets = [
            BUDGET,
            PoolBudget { memory: Some((1000, 300)), ..BUDGET },
            PoolBudget { most_pages: 70, ..BUDGET },
            PoolBudget { memory: None, ..BUDGET },
            PoolBudget { memory: None, groups: 3, ..BUDGET },
        ];
        assert_eq!(budgets.map(|budget| pool(budget, 60, None).unwrap()), [400, 200, 70, 60, 180]);
    }

    #[test]
    fn one_context_includes_a_recurrent_state_and_its_snapshots() {
        let state = crate::StatePages { snapshot: 10, working: 12 };
        let options = Options { state, ..Options::new(Batching::new(8, 8, 64), 60 * PAGE_TOKENS, 1) };
        assert_eq!(PoolBudget { memory: None, ..BUDGET }.pages(&options).unwrap(), 60 + 12 + 3 * 10);
    }

    #[test]
    fn shared_memory_is_left_to_other_programs_unless_one_context_needs_it() {
        let shared = PoolBudget { is_shared: true, ..BUDGET };
        assert_eq!([2, 50, 300, 900].map(|context| pool(shared, context, None).unwrap()), [16, 100, 300, 400]);
    }

    #[test]
    fn what_cannot_fit_is_refused_with_the_flag_to_change() {
        let refusal = |budget, pages| pool(budget, 2, pages).unwrap_err().to_string();
        assert_eq!(pool(BUDGET, 2, Some(900)).unwrap(), 900);
        assert!(refusal(BUDGET, Some(901)).contains("900 do; lower --num-gpu-blocks-override"));
        assert!(refusal(PoolBudget { memory: None, ..BUDGET }, Some(1000)).contains("999 do"));
        assert!(refusal(PoolBudget { fixed_bytes: 600, ..BUDGET }, None).contains("--gpu-memory-utilization"));
    }
}
