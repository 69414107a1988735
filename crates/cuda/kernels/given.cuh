// What the host gives for the tokens of a pass whose rows may have embeddings. Without those, `given.tokens` is null.
#pragma once
#include "common.cuh"

DEVICE bool has_vectors(const Given& given, u32 token) {
    return given.tokens && fresh<u32>(&given.tokens[token].has_vectors);
}

// The position by which a pair of a rope turns. `axes` is null, or has each pair's axis, and 3 for a pair with none.
DEVICE u32 rope_position(const Given& given, u32 token, u32 position, const f32* axes, u32 pair) {
    u32 axis = given.tokens && axes ? (u32)constant<f32>(axes + pair) : 3;
    return axis < 3 ? position - fresh<u32>(&given.tokens[token].lags[axis]) : position;
}

// The row of an embedding table for a token of the pass, or NONE if another rank has it.
DEVICE u32 table_row(const Given& given, const Token* tokens, u32 token, TokenRange range) {
    u32 id = fresh<u32>(&tokens[token].id);
    u32 index = (has_vectors(given, token) ? given.placeholder : id) - range.first;
    return index < range.count ? stored_channel(index) : NONE;
}
