// Copies each token's row of the embedding, if it is in this piece of the table. A token has a workgroup.

@group(0) @binding(1) var<storage, read> places: array<Place>;
@group(0) @binding(2) var<storage, read_write> out: array<Eight>;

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
        if i / 4 < args.runs {
            values = eight(Channel(row / LANES * args.tile_quads, row % LANES), i / 4, i % 4);
        }
        out[group.x * (args.stride / 8) + i] = values;
    }
}
