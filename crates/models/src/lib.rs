//! Finds and reads checkpoints, and turns each model family into a program.
