// The group's mean query against the mean key of each quarter of a page. A page scores its best quarter.

fn summarize(keys, values) {
    #{ centroids: keys.mean("token", 4) }
}

fn score(q, page) {
    q.mean("head").dot(page.centroids).max("token")
}
