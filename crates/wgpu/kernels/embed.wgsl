// Copies each token's row of the embedding, if it is in this piece of the table. A token has a workgroup.

@group(0) @binding(1) var<storage, read> places: array<Place>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

const THREADS = 256u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let row = places[group.x].token - args.first_channel;
    if row >= args.tiles * LANES {
        return;
    }
    for (var i = id; i < args.stride / 8; i += THREADS) {
        var values = Eight();
        var low = 8 * i + IOTA;
        var high = low + 4;
        if 8 * i < args.width {
            values = eight(Channel(row / LANES * args.tile_quads, row % LANES), i / 4, i % 4);
            if IS_REORDERED == 1 {
                low = columns_of(0, 2 * i);
                high = columns_of(0, 2 * i + 1);
            }
        }
        @unroll for (var k = 0u; k < 4; k++) {
            out[group.x * args.stride + low[k]] = values.low[k];
            out[group.x * args.stride + high[k]] = values.high[k];
        }
    }
}
