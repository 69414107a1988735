//! The CUDA platform.
