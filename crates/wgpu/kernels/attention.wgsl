// Attention over pages, whose layout is in pool.wgsl. A query sees the keys up to the position of its place. If attention
// is not causal, the host gives every query the position of the last key.
//
// A workgroup has a tile of up to QUERIES queries of one span and one KV head. It takes keys in blocks of KEYS, at
// fixed positions. First each thread scores one key against all queries, summing channels from left to right. Then
// PARTS threads for each query turn scores into shares, which they sum in turns. Last, each thread sums four
// channels of the values for EACH queries, over the keys from left to right. Blocks are folded from left to right.
//
// In a step that is split, a workgroup has one block, and leaves the folding to merge.wgsl.

@group(0) @binding(0) var<storage, read> tiles: array<Tile>;
@group(0) @binding(1) var<storage, read> places: array<Place>;
@group(0) @binding(2) var<storage, read> tables: array<u32>;
@group(0) @binding(3) var<storage, read> queries: array<vec4f>;
@group(0) @binding(4) var<storage, read> pool: array<vec2u>;
@group(0) @binding(5) var<storage, read_write> out: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> blocks: array<Attended>;

const QUADS = DIM / 4;
const VALUE_QUADS = VALUE_DIM / 4;
// The threads that share the channels of a value are a team.
const TEAMS = KEYS / VALUE_QUADS;
// Padded, so that neighbouring queries are in different banks.
const PITCH = KEYS + PARTS;

var<workgroup> own_queries: array<vec4f, QUERIES * QUADS>;
var<workgroup> shares: array<f32, QUERIES * PITCH>;
var<workgroup> part_tops: array<f32, QUERIES * PARTS>;
var<workgroup> part_shares: array<f32, QUERIES * PARTS>;
var<workgroup> page_starts: array<u32, KEYS / PAGE_TOKENS>;

// A query's number counts those of one KV head, token by token. This is its row among all heads of all tokens.
fn query_row(query: u32, head: u32) -> u32 {
    return query / args.group * args.all_heads + (args.first_head + head) * args.group + query % args.group;
}

fn top_of(q: u32) -> f32 {
    var top = LOWEST;
    @unroll for (var part = 0u; part < PARTS; part++) {
        top = max(top, part_tops[q * PARTS + part]);
    }
    return ceil(top);
}

// Every thread must call it, with the position of query `id / PARTS`.
fn scores_to_shares(id: u32, first_key_of_block: u32, tile: Tile, position: u32) {
    let q = id / PARTS;
    let first = q * PITCH + id % PARTS;
    var scores: array<f32, PART_KEYS>;
    var seen = 0u;
    if q < tile.count {
        var top = LOWEST;
        @unroll for (var j = 0u; j < PART_KEYS; j++) {
            let key = first_key_of_block + j * PARTS + id % PARTS;
            let is_seen = first_key(position) <= key && key <= position;
            seen |= u32(is_seen) << j;
            scores[j] = select(LOWEST, shares[first + j * PARTS], is_seen);
            top = max(top, scores[j]);
        }
        part_tops[id] = top;
    }
    workgroupBarrier();
    if q < tile.count {
        let top = top_of(q);
        var sum = 0.0;
        @unroll for (var j = 0u; j < PART_KEYS; j++) {
            let share = select(0.0, exp2(scores[j] - top), (seen >> j & 1) > 0);
            shares[first + j * PARTS] = share;
            sum += share;
        }
        part_shares[id] = sum;
    }
}

@compute @workgroup_size(KEYS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let tile = tiles[group.x];
    let place = places[tile.first / args.group];
    let last_key = places[(tile.first + tile.count - 1) / args.group].position;
    let own_position = places[(tile.first + min(id / PARTS, tile.count - 1)) / args.group].position;
    var first_block = first_key(place.position) / KEYS;
    var last_block = last_key / KEYS;
    if args.size.blocks > 0 {
        if group.z < first_block || group.z > last_block {
            return;
        }
        first_block = group.z;
        last_block = group.z;
    }
    for (var i = id; i < QUERIES * QUADS; i += KEYS) {
        own_queries[i] = queries[query_row(tile.first + min(i / QUADS, tile.count - 1), group.y) * QUADS + i % QUADS];
    }
    let quad = id % VALUE_QUADS;
    let first_own = select(QUERIES, id / VALUE_QUADS * EACH, id / VALUE_QUADS < TEAMS);
    var all: array<Attended, EACH>;
    @unroll for (var e = 0u; e < EACH; e++) {
        all[e] = NOTHING;
    }

    let table = place.row * args.table_stride + args.table_start;
    // A page before this key's may have been given back, and hold NaN. Its scores are masked, and its values skipped.
    let first_kept_key = first_key(place.position) / PAGE_TOKENS * PAGE_TOKENS;
    for (var block = first_block; block <= last_block; block++) {
        let count = min(KEYS, last_key + 1 - block * KEYS);
        let page_start = head_start(tables[table + (block * KEYS + min(id, count - 1)) / PAGE_TOKENS], group.y);
        workgroupBarrier();
        if id % PAGE_TOKENS == 0 {
            page_starts[id / PAGE_TOKENS] = page_start;
        }
        var scores = array<f32, QUERIES>();
        for (var first = 0u; first < QUADS && id < count; first += KEYS_AHEAD) {
            var keys: array<vec2u, KEYS_AHEAD>;
            @unroll for (var c = 0u; c < KEYS_AHEAD; c++) {
                keys[c] = pool[page_start + key_offset(id % PAGE_TOKENS, first + c)];
            }
            @unroll for (var c = 0u; c < KEYS_AHEAD; c++) {
                let key = widen(keys[c]);
                @unroll for (var q = 0u; q < QUERIES; q++) {
                    scores[q] = add_products(scores[q], key, own_queries[q * QUADS + first + c]);
                }
            }
        }
        @unroll for (var q = 0u; q < QUERIES; q++) {
            shares[q * PITCH + id] = scores[q];
        }
        workgroupBarrier();
        scores_to_shares(id, block * KEYS, tile, own_position);
        workgroupBarrier();

        var sums = array<vec4f, EACH>();
        let skipped = first_kept_key - min(first_kept_key, block * KEYS);
        for (var first = skipped; first < count && first_own < tile.count; first += PAGE_TOKENS) {
            let start = page_starts[first / PAGE_TOKENS];
            var values: array<vec2u, PAGE_TOKENS>;
            @unroll for (var k = 0u; k < PAGE_TOKENS; k++) {
                values[k] = pool[start + value_offset(k, quad)];
            }
            @unroll for (var k = 0u; k < PAGE_TOKENS; k++) {
                // A slot past the last key may hold NaN, which a share of zero would not hide.
                let value = widen(select(vec2u(), values[k], first + k < count));
                @unroll for (var e = 0u; e < EACH; e++) {
                    let share = vec4(shares[min(first_own + e, QUERIES - 1) * PITCH + first + k]);
                    sums[e] = fma(share, value, sums[e]);
                }
            }
        }
        @unroll for (var e = 0u; e < EACH; e++) {
            let q = min(first_own + e, QUERIES - 1);
            var total = 0.0;
            @unroll for (var part = 0u; part < PARTS; part++) {
                total += part_shares[q * PARTS + part];
            }
            all[e] = fold(all[e], Attended(top_of(q), total, sums[e]));
        }
    }

    @unroll for (var e = 0u; e < EACH; e++) {
        if first_own + e < tile.count {
            let row = query_row(tile.first + first_own + e, group.y);
            if args.size.blocks > 0 {
                blocks[(row * args.size.blocks + group.z) * VALUE_QUADS + quad] = all[e];
            } else {
                out[row * VALUE_QUADS + quad] = mean(all[e]);
            }
        }
    }
}
