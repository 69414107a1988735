// The group's mean query against each page's mean key.

fn summarize(keys, values) {
    #{ centroid: keys.mean("token") }
}

fn score(q, page) {
    q.mean("head").dot(page.centroid)
}
