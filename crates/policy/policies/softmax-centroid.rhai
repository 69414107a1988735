// Each head shares out its attention over the pages' mean keys. A page scores the largest share that it gets.

fn summarize(keys, values) {
    #{ centroid: keys.mean("token") }
}

fn score(q, page) {
    (q.dot(page.centroid) * scale()).softmax("page").max("head")
}
