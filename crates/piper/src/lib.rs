//! Speaks text with Piper voices.
