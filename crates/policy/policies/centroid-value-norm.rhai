// The centroid score, weighted by how large the page's values are.

fn summarize(keys, values) {
    #{ centroid: keys.mean("token"), weight: values.norm("dim").mean("token") }
}

fn score(q, page) {
    q.mean("head").dot(page.centroid) * page.weight
}
