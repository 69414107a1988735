// The layout of a piece of the KV pool, which has `args.heads` KV heads of every page. An element is a quad: four
// channels in bf16. A head's part of a page is its keys as [quad][token], and then its values as [token][quad].

fn head_start(page: u32, head: u32) -> u32 {
    return (page * args.heads + head) * PAGE_TOKENS * (QUADS + VALUE_QUADS);
}

// These two count from the head's start.
fn key_offset(slot: u32, quad: u32) -> u32 {
    return quad * PAGE_TOKENS + slot;
}

fn value_offset(slot: u32, quad: u32) -> u32 {
    return PAGE_TOKENS * QUADS + slot * VALUE_QUADS + quad;
}
