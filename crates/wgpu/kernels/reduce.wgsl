// Reductions over a workgroup, as a binary tree: thread i takes in thread i + 128, then i + 64, and so on.
// Every thread must call them, and every thread gets the result.

const THREADS = 256u;

var<workgroup> terms: array<vec4f, THREADS>;
var<workgroup> entries: array<Entry, THREADS>;

fn sum_of_all(id: u32, own: vec4f) -> vec4f {
    terms[id] = own;
    for (var half = THREADS / 2; half > 0; half /= 2) {
        workgroupBarrier();
        if id < half {
            terms[id] += terms[id + half];
        }
    }
    return workgroupUniformLoad(&terms[0]);
}

fn first_of_all(id: u32, own: Entry) -> Entry {
    entries[id] = own;
    for (var half = THREADS / 2; half > 0; half /= 2) {
        workgroupBarrier();
        if id < half && precedes(entries[id + half], entries[id]) {
            entries[id] = entries[id + half];
        }
    }
    return workgroupUniformLoad(&entries[0]);
}
