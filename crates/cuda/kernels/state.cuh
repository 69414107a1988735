// Where a recurrent state lies. It is cut into chunks, and a page of the pool holds several, in whichever arrays it has.
// Defined per variant: PAGE_CHUNKS, the chunks in a page.
#pragma once
#include "common.cuh"

// Byte `offset` of the state in these pages. What follows it is contiguous up to the next multiple of STATE_CHUNK.
DEVICE u8* state_at(const StateChunk* chunks, const u32* pages, u32 offset) {
    u32 index = offset / STATE_CHUNK;
    const StateChunk chunk = chunks[index % PAGE_CHUNKS];
    return chunk.first + pages[index / PAGE_CHUNKS] * chunk.page_stride + offset % STATE_CHUNK;
}
