// Where a recurrent state lies. It is cut into chunks, and a page of the pool holds several, in whichever arrays it has.
#pragma once
#include "common.cuh"

// Byte `offset` of the state in these pages. What follows it is contiguous up to the next multiple of STATE_CHUNK.
DEVICE u8* state_at(const StateMemory& memory, const u32* pages, u32 offset) {
    u32 index = offset / STATE_CHUNK;
    const StateChunk chunk = memory.chunks[index % memory.page_chunks];
    return chunk.first + pages[index / memory.page_chunks] * chunk.page_stride + offset % STATE_CHUNK;
}
