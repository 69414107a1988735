// An upper bound on q . k over a page's keys, from each channel's range (Tang et al., "Quest", 2024).

fn summarize(keys, values) {
    #{ high: keys.max("token"), low: keys.min("token") }
}

fn score(q, page) {
    max(q * page.high, q * page.low).sum("dim").max("head")
}
