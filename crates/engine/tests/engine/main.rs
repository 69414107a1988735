//! The engine on a tiny random model, through the interpreter.

mod adapters;
mod controls;
mod drafts;
mod faults;
mod guides;
mod harness;
mod heads;
mod limits;
mod logprobs;
mod offload;
mod recurrent;
mod replicas;
mod rig;
mod scheduling;
mod slow_masks;
mod sparse;
mod text;
mod windows;
