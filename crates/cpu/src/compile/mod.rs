//! From a program to a plan: instructions over one arena of activations, and a place for each weight.

pub mod lower;
pub mod plan;
pub mod weights;
