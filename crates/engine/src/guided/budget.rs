//! How long a step may wait for its masks. Durations go in and come out; there is no clock here.

use std::time::Duration;

/// What the mask of an ordinary grammar may take, for each token of the vocabulary: 0.3 ms for 150,000 tokens.
const ORDINARY_PER_TOKEN: Duration = Duration::from_nanos(2);
/// The same for a small vocabulary, where handing the work to a thread costs most.
const ORDINARY_AT_LEAST: Duration = Duration::from_micros(50);
/// The most credit, and so the longest pause that streams see. A new grammar's first masks are paid from it.
const MAX_CREDIT: Duration = Duration::from_millis(50);
/// Credit is earned at one part in this many of the time that is not spent waiting for slow masks. So those take at
/// most a quarter of all time.
const WORK_PER_CREDIT: u32 = 3;
/// If the device was still busy for a time `t` after it got its masks, a wait of this many times `t` is taken to have
/// been hidden behind the forward pass. More would let slow masks hide behind a slow sampler.
const HIDDEN_PER_BUSY: u32 = 2;

/// The masks of one step: how long ordinary ones would take, and how long these have.
pub(super) struct StepWork {
    allowance: Duration,
    threads: usize,
    total: Duration,
    longest: Duration,
}

impl StepWork {
    /// A task has taken this long.
    pub fn add(&mut self, took: Duration) {
        self.total += took;
        self.longest = self.longest.max(took);
    }

    /// Whether the tasks so far fit the allowance, on threads that have their cores to themselves.
    pub fn is_ordinary(&self) -> bool {
        self.longest.max(self.total / self.threads as u32) <= self.allowance
    }
}

pub(super) struct WaitBudget {
    ordinary_mask: Duration,
    credit: Duration,
    /// How much longer the step in flight waited than ordinary masks take, and how much of that the credit paid.
    excess: Duration,
    paid: Duration,
    /// How long a mask could have taken in each of the last two steps, with credit still growing.
    slack: [Duration; 2],
}

impl WaitBudget {
    pub fn new(vocab: usize) -> Self {
        Self {
            ordinary_mask: (ORDINARY_PER_TOKEN * vocab as u32).max(ORDINARY_AT_LEAST),
            credit: MAX_CREDIT,
            excess: Duration::ZERO,
            paid: Duration::ZERO,
            slack: [Duration::ZERO; 2],
        }
    }

    pub fn ordinary_mask(&self) -> Duration {
        self.ordinary_mask
    }

    pub fn credit(&self) -> Duration {
        self.credit
    }

    /// `tasks` has each task's number of masks, which follow each other on one thread.
    pub fn step_work(&self, tasks: impl Iterator<Item = usize> + Clone, threads: usize) -> StepWork {
        let shared_out = tasks.clone().sum::<usize>().div_ceil(threads);
        let allowance = self.ordinary_mask * tasks.fold(shared_out, usize::max) as u32;
        StepWork { allowance, threads, total: Duration::ZERO, longest: Duration::ZERO }
    }

    /// The longest wait for a step's masks.
    pub fn patience(&self, work: &StepWork) -> Duration {
        work.allowance + self.credit
    }

    pub fn spend(&mut self, waited: Duration, work: &StepWork) {
        self.excess = if work.is_ordinary() { Duration::ZERO } else { waited.saturating_sub(work.allowance) };
        self.paid = self.excess.min(self.credit);
        self.credit -= self.paid;
    }

    /// A step has ended, `elapsed` after the one before. The step loop waited `device_wait` for it.
    pub fn step_ended(&mut self, elapsed: Duration, device_wait: Duration) {
        let earned = elapsed.saturating_sub(std::mem::take(&mut self.excess)) / WORK_PER_CREDIT;
        let refunded = std::mem::take(&mut self.paid).min(device_wait * HIDDEN_PER_BUSY);
        self.credit = (self.credit + earned + refunded).min(MAX_CREDIT);
        self.slack = [self.slack[1], device_wait.max(earned / 2)];
    }

    /// Whether steps can wait for masks that take this long: they are ordinary, or quick beside a step.
    pub fn affords(&self, mask: Duration) -> bool {
        let is_quick = self.slack.iter().all(|&slack| mask <= slack);
        mask <= self.ordinary_mask || is_quick && self.credit >= MAX_CREDIT / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEPS: u32 = 5000;

    /// Runs steps of `micros` on a device that spends a twentieth of that on sampling. `masks` gives the microseconds
    /// that each step's masks take. Returns how many steps gave up on them, and the share of the full speed.
    fn run(micros: u64, rounds: usize, masks: impl Fn(u32) -> u64) -> (u32, f64) {
        let step = Duration::from_micros(micros);
        let sampling = step / 20;
        let mut budget = WaitBudget::new(150_000);
        let mut late = 0;
        let mut total = Duration::ZERO;
        for number in 0..STEPS {
            let needed = Duration::from_micros(masks(number));
            let mut work = budget.step_work([rounds].into_iter(), 1);
            let waited = needed.min(budget.patience(&work));
            work.add(waited);
            late += u32::from(waited < needed);
            budget.spend(waited, &work);
            let elapsed = waited.max(step - sampling) + sampling;
            budget.step_ended(elapsed, elapsed - waited);
            total += elapsed;
        }
        (late, (step * STEPS).div_duration_f64(total))
    }

    #[test]
    fn ordinary_masks_are_always_awaited_even_with_a_costly_one_now_and_then() {
        for step in [1_000, 3_000, 15_000] {
            // 64 streams on 12 threads. Every fiftieth step has a new grammar's first masks.
            let (late, _) = run(step, 6, |number| if number % 50 == 0 { 8_000 } else { 6 * 200 });
            assert_eq!(late, 0, "steps of {step} µs");
        }
    }

    #[test]
    fn quick_masks_that_a_busy_host_delays_cost_no_credit() {
        let mut budget = WaitBudget::new(150_000);
        let mut work = budget.step_work([1; 64].into_iter(), 12);
        (0..64).for_each(|_| work.add(Duration::from_micros(200)));
        budget.spend(Duration::from_millis(20), &work);
        assert_eq!(budget.credit(), MAX_CREDIT);
        work.add(Duration::from_millis(5));
        budget.spend(Duration::from_millis(20), &work);
        assert!(budget.credit() < MAX_CREDIT);
    }

    #[test]
    fn masks_that_the_forward_pass_hides_are_awaited() {
        assert_eq!(run(15_000, 6, |_| 10_000), (0, 1.0));
    }

    #[test]
    fn slow_masks_leave_most_of_the_speed_however_they_are_spread() {
        for step in [1_000, 15_000] {
            for every in [1, 2, 10, 100] {
                for slow in [2 * step, 40_000, 1_000_000] {
                    let (_, speed) = run(step, 1, |number| if number % every == 0 { slow } else { 0 });
                    assert!(speed > 0.7, "{speed} with {slow} µs every {every} steps of {step} µs");
                }
            }
        }
    }
}
