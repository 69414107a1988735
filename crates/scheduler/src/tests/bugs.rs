//! Bugs that are planted in the simulation, to show that it would notice real ones.

use super::simulation::Simulation;

/// Faults that the simulation must notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bug {
    /// A row gets its pages in the wrong order.
    SwappedPages,
    /// A chunk's first position is taken for computed.
    SkippedToken,
    /// Tenants share a cache.
    IgnoredSalt,
    /// A cancel never arrives.
    LostCancel,
    /// A submission never arrives.
    LostRequest,
    /// A policy with state is taken for one without, so cached pages spare it a replay.
    ForgottenState,
    /// Drafts are accepted unchecked.
    UncheckedDraft,
    /// A draft model or a head does not compute the positions that it lacks.
    SkippedCatchUp,
    /// A step does not wait for the save of a page that it overwrites.
    IgnoredUrgency,
    /// A transfer that broke off is taken for whole.
    OverstatedFetch,
    /// A loan is never repaid.
    KeptLoan,
    /// A window's oldest page is given back when one query still reads one key of it.
    EarlyGiveBack,
    /// A hit is taken although the oldest page of its window is gone.
    IncompleteWindow,
    /// A hit gives one sliding group the pages of another.
    MixedGroups,
    /// Two rows have one recurrent state.
    SharedState,
    /// A row resumes from whatever its own pages held before.
    StaleState,
    /// A snapshot is taken a page too early.
    MisplacedSnapshot,
    /// A snapshot is cached and never written.
    UnwrittenSnapshot,
    /// A row has another slot than its adapter's.
    WrongAdapter,
}

#[test]
fn planted_bugs_are_caught() {
    for (bug, symptom) in [
        (Bug::SwappedPages, "output"),
        (Bug::SkippedToken, "output"),
        (Bug::IgnoredSalt, "output"),
        (Bug::ForgottenState, "output"),
        (Bug::UncheckedDraft, "output"),
        (Bug::SkippedCatchUp, "draft"),
        (Bug::IgnoredUrgency, "output"),
        (Bug::OverstatedFetch, "output"),
        (Bug::EarlyGiveBack, "output"),
        (Bug::IncompleteWindow, "output"),
        (Bug::MixedGroups, "output"),
        (Bug::SharedState, "output"),
        (Bug::StaleState, "output"),
        (Bug::MisplacedSnapshot, "output"),
        (Bug::UnwrittenSnapshot, "output"),
        (Bug::WrongAdapter, "adapter"),
        (Bug::KeptLoan, "leak"),
        (Bug::LostCancel, "leak"),
        (Bug::LostRequest, "stall"),
    ] {
        let caught = |seed| Simulation::new(seed, Some(bug)).run().is_err_and(|error| error.starts_with(symptom));
        // Few runs overwrite a page while it is being saved.
        let seeds = if bug == Bug::IgnoredUrgency { 100 } else { 40 };
        assert!((0..seeds).any(caught), "{bug:?} went unnoticed");
    }
}
