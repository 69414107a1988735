// The mean of each group of channels over all of an item's rows, and the inverse of its standard deviation.
//
// A group of an item has a workgroup, which reads it twice: for the mean, and for the squares around that. Thread i sums
// every 256th value from the i-th on, row after row, and the threads' sums meet as reduce.wgsl says.

// Each item's first row, and then the end of the last.
@group(0) @binding(0) var<storage, read> starts: array<u32>;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> moments: array<vec2f>;

fn value_of(group: vec3u, i: u32) -> f32 {
    let row = starts[group.x] + i / args.channels;
    return x[row * args.stride + args.column + group.y * args.channels + i % args.channels];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let count = (starts[group.x + 1] - starts[group.x]) * args.channels;
    var sum = 0.0;
    for (var i = id; i < count; i += THREADS) {
        sum += value_of(group, i);
    }
    let mean = sum_of_all(id, vec4(sum)).x / f32(max(count, 1));
    var squares = 0.0;
    for (var i = id; i < count; i += THREADS) {
        let centred = value_of(group, i) - mean;
        squares = fma(centred, centred, squares);
    }
    let variance = sum_of_all(id, vec4(squares)).x / f32(max(count, 1));
    if id == 0 {
        moments[group.x * args.groups + group.y] = vec2(mean, inverseSqrt(variance + args.eps));
    }
}
