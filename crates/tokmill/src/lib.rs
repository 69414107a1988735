//! A model serving engine: fast, small, and the same bits for the same request.
