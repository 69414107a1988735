//! The step loop and the request streams.
