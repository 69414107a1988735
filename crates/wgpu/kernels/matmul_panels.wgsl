// The matmul of matmul.wgsl for many rows. A workgroup unpacks each weight once for 64 rows.
//
// It takes the runs of one slice after another. Its threads put a run of 64 channels and 64 rows in workgroup
// memory, request the next run, and meanwhile each continues the sums of 4 channels by 8 rows.

const THREADS = 128u;
const CHANNELS = TILES * LANES;
const RUN_QUADS = RUN / 4;
// The threads that have the same rows, and those that have the same channels.
const ACROSS = CHANNELS / 4;
const DOWN = ROWS / 8;

// A loop's index has a dimension of its own, so that only a thread's index needs a bounds check.
var<workgroup> run_weights: array<array<array<vec4f, ACROSS>, 4>, RUN_QUADS>;
// Padded, so that neighbouring rows are in different banks.
var<workgroup> run_inputs: array<array<array<vec4f, RUN_QUADS + 1>, DOWN>, 8>;

// A thread's share of a run: half of one channel's weights, and a quad of four rows.
struct Share {
    weights: array<Eight, 2>,
    inputs: array<vec4f, 4>,
}

fn fetch(id: u32, slot: u32, channel: Channel, starts: array<u32, 4>, run: u32) -> Share {
    var share: Share;
    @unroll for (var i = 0u; i < 2; i++) {
        share.weights[i] = eight(channel, run, id / CHANNELS * 2 + i);
    }
    @unroll for (var i = 0u; i < 4; i++) {
        share.inputs[i] = inputs_for(slot, starts[i], run * RUN_QUADS + id % RUN_QUADS);
    }
    return share;
}

fn publish(id: u32, share: Share) {
    @unroll for (var i = 0u; i < 2; i++) {
        let quad = id / CHANNELS * 4 + 2 * i;
        run_weights[quad][id % CHANNELS / ACROSS][id % ACROSS] = share.weights[i].low;
        run_weights[quad + 1][id % CHANNELS / ACROSS][id % ACROSS] = share.weights[i].high;
    }
    @unroll for (var i = 0u; i < 4; i++) {
        run_inputs[2 * i + id / RUN_QUADS / DOWN][id / RUN_QUADS % DOWN][id % RUN_QUADS] = share.inputs[i];
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let slot = slot_of_group(group.x);
    if slot == NONE {
        return;
    }
    let first_tile = slot * args.tiles + group.y * TILES;
    let channel = Channel((first_tile + id % CHANNELS / LANES) * args.tile_quads, id % LANES);
    var starts: array<u32, 4>;
    @unroll for (var i = 0u; i < 4; i++) {
        starts[i] = start_of(group.x, (i * THREADS + id) / RUN_QUADS);
    }
    // Four neighbours make a square, so that pairs of them read the same address.
    let across = id % 32 / 4 * 2 + id % 2;
    let down = id / 32 * 2 + id / 2 % 2;

    var share = fetch(id, slot, channel, starts, 0);
    var totals = array<vec4f, 8>();
    for (var slice = 0u; slice < min(SLICES, args.runs); slice++) {
        var sums = array<vec4f, 8>();
        for (var run = slice; run < args.runs; run += SLICES) {
            workgroupBarrier();
            publish(id, share);
            workgroupBarrier();
            let next = select(min(slice + 1, args.runs - 1), run + SLICES, run + SLICES < args.runs);
            share = fetch(id, slot, channel, starts, next);
            @unroll for (var quad = 0u; quad < 8; quad++) {
                var w: array<vec4f, 4>;
                @unroll for (var c = 0u; c < 4; c++) {
                    w[c] = run_weights[quad][c][across];
                }
                @unroll for (var r = 0u; r < 8; r++) {
                    let input = run_inputs[r][down][quad];
                    @unroll for (var k = 0u; k < 4; k++) {
                        sums[r] = fma(vec4(w[0][k], w[1][k], w[2][k], w[3][k]), vec4(input[k]), sums[r]);
                    }
                }
            }
        }
        @unroll for (var r = 0u; r < 8; r++) {
            totals[r] += sums[r];
        }
    }

    @unroll for (var r = 0u; r < 8; r++) {
        @unroll for (var c = 0u; c < 4; c++) {
            store(group, r * DOWN + down, c * ACROSS + across, totals[r][c]);
        }
    }
}
