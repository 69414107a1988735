//! The programs that the checks run, with seeded weights.

pub mod adapters;
pub mod edit;
pub mod encoders;
pub mod heads;
pub mod large;
pub mod layers;
pub mod lookup;
pub mod model;
pub mod random;
pub mod shapes;
pub mod source;
pub mod texts;
pub mod weights;
