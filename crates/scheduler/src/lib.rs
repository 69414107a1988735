//! Decides what each step computes: queues, KV pages and the prefix cache.
