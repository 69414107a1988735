// A running average of the centroid score, so that a page which mattered a few tokens ago stays in view.

const MEMORY = 0.5;

fn summarize(keys, values) {
    #{ centroid: keys.mean("token") }
}

fn state() {
    #{ average: 0.0 }
}

fn score(q, page, state) {
    let now = q.mean("head").dot(page.centroid);
    let average = global::MEMORY * state.average + (1 - global::MEMORY) * now;
    #{ score: average, average: average }
}
