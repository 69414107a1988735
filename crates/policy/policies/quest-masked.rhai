// Quest without the quarter of the channels that rope turns fastest, whose range within a page says little.
// Channel i pairs with channel i + size / 2, and the first pairs are the fastest.

fn slow(x, half) {
    let pairs = x.size("dim") / 2;
    x.channels(half * pairs + pairs / 4..(half + 1) * pairs)
}

fn summarize(keys, values) {
    let high = keys.max("token");
    let low = keys.min("token");
    #{ high0: slow(high, 0), low0: slow(low, 0), high1: slow(high, 1), low1: slow(low, 1) }
}

fn score(q, page) {
    let first = max(slow(q, 0) * page.high0, slow(q, 0) * page.low0);
    let second = max(slow(q, 1) * page.high1, slow(q, 1) * page.low1);
    (first + second).sum("dim").max("head")
}
