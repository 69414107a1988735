//! Lets scratch buffers whose lives do not meet be one.
//!
//! wgpu refuses a launch that reads one part of a buffer and writes another, so values cannot lie side by side in one
//! range of memory. What is planned is therefore which buffer each value gets, and that is as large as its largest value.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use tokmill_runtime::buffers::{self, Need};

use crate::plan::{Buffer, Plan};

/// Renumbers a plan's scratch buffers, which have `bytes` each, and reserves those that remain.
pub fn share(plan: &mut Plan, bytes: &[usize]) {
    let mut lives = BTreeMap::new();
    for (time, launch) in plan.launches().enumerate() {
        for buffer in &launch.buffers {
            if let Buffer::Scratch(id) = *buffer {
                lives.entry(id).or_insert((time, time)).1 = time;
            }
        }
    }
    // Each takes one unit, so that its offset is a buffer's number. The largest go first, and so share with each other.
    let mut ids: Vec<usize> = lives.keys().copied().collect();
    ids.sort_by_key(|&id| Reverse(bytes[id]));
    let needs: Vec<Need> = ids.iter().map(|id| Need { bytes: 1, life: lives[id].0..=lives[id].1 }).collect();
    let shared: BTreeMap<usize, usize> = ids.into_iter().zip(buffers::place(&needs, 1).offsets).collect();

    for (&id, &number) in &shared {
        plan.reserve::<u8>(Buffer::Scratch(number), bytes[id]);
    }
    for buffer in plan.forward.iter_mut().chain(&mut plan.sample).flat_map(|launch| &mut launch.buffers) {
        if let Buffer::Scratch(id) = buffer {
            *id = shared[id];
        }
    }
}
