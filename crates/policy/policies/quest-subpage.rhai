// Quest over each half of a page. The bound is tighter, and the fields are twice the size.

fn summarize(keys, values) {
    #{ high: keys.max("token", 8), low: keys.min("token", 8) }
}

fn score(q, page) {
    max(q * page.high, q * page.low).sum("dim").max("token").max("head")
}
