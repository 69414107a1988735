//! Finds decoding rows that share pages. Their queries go in one tile for the shared blocks, which are then read once.

use std::ops::Range;

use tokmill_runtime::PageId;

use crate::abi::{BLOCK_KEYS, PAGE_TOKENS, RowSpan, SPAN_KEYS};

const BLOCK_PAGES: usize = (BLOCK_KEYS / PAGE_TOKENS) as usize;
/// A group must save reading this many blocks of each head; below that, the extra kernels cost more than L2 hits.
const WORTH_SHARING: usize = 16;

pub struct Reader<'a> {
    pub span: RowSpan,
    /// Where it starts if no draft in flight is accepted.
    pub lowest: u32,
    pub adapter: Option<u32>,
    pub pages: &'a [PageId],
}

/// Sorts the readers so that each group's are neighbours, and marks them. Returns how many of `slots` they take.
pub fn form(readers: &mut [Reader], tile_tokens: u32, slots: u32) -> u32 {
    let is_long = |reader: &Reader| reader.span.len > tile_tokens / 2;
    // A sparse layer leaves out the groups of sparse rows, so the two kinds stay apart. Rows with different adapters
    // share no page, and a matmul takes the adapters of neighbouring rows one after another.
    readers.sort_by_key(|reader| (is_long(reader), reader.span.selects > 0, reader.adapter, reader.pages));
    let short = readers.partition_point(|reader| !is_long(reader));
    let common: Vec<usize> = readers[..short].windows(2).map(|pair| shared_blocks(&pair[0], &pair[1])).collect();
    let slots_of = |RowSpan { start, len, .. }| len * (start + len).div_ceil(SPAN_KEYS);
    let mut used = 0;
    for (range, blocks) in best_groups(&common, 0, tile_tokens as usize).1 {
        let mut rest = &mut readers[range];
        while !rest.is_empty() {
            let sums = rest.iter().scan(0, |sum, reader| {
                *sum += reader.span.len;
                Some(*sum)
            });
            let (count, tokens) = (1..).zip(sums).take_while(|&(_, sum)| sum <= tile_tokens).last().expect("one fits");
            let group = rest.split_off_mut(..count).expect("they were counted");
            if count > 1 && used + group.iter().map(|reader| slots_of(reader.span)).sum::<u32>() <= slots {
                group[0].span.group_tokens = tokens;
                for Reader { span, .. } in group {
                    (span.shared, span.first_slot) = (blocks as u32 * BLOCK_KEYS, used);
                    used += slots_of(*span);
                }
            }
        }
    }
    used
}

/// The whole blocks that two rows share before their own tokens.
fn shared_blocks(a: &Reader, b: &Reader) -> usize {
    let most = if (a.span.selects > 0) == (b.span.selects > 0) { a.lowest.min(b.lowest) / BLOCK_KEYS } else { 0 };
    let blocks = a.pages.chunks_exact(BLOCK_PAGES).zip(b.pages.chunks_exact(BLOCK_PAGES));
    blocks.take(most as usize).take_while(|(a, b)| a == b).count()
}

/// The blocks saved by the best grouping of rows `first..=first + common.len()`, and each group with the blocks that it
/// shares. `common[i]` is what row `first + i` shares with the next. Rows that share more than all of them do may form
/// groups of their own instead, whichever saves more.
fn best_groups(common: &[usize], first: usize, tile_tokens: usize) -> (usize, Vec<(Range<usize>, usize)>) {
    let Some(&least) = common.iter().min() else { return (0, Vec::new()) };
    let (mut saved, mut groups, mut start) = (0, Vec::new(), first);
    for run in common.split(|&blocks| blocks == least) {
        let (more, found) = best_groups(run, start, tile_tokens);
        saved += more;
        groups.extend(found);
        start += run.len() + 1;
    }
    let rows = common.len() + 1;
    let together = least * (rows - rows.div_ceil(tile_tokens));
    if together >= saved.max(WORTH_SHARING) { (together, vec![(first..first + rows, least)]) } else { (saved, groups) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row has the id of its prefix, the prefix's tokens, and a span. Gives each one's shared keys and group size.
    fn grouped(rows: &[(u32, u32, Range<u32>)], slots: u32) -> Vec<(u32, u32)> {
        let table = |(row, (prefix, shared, positions)): (u32, &(u32, u32, Range<u32>))| {
            let owner = |page| if page < shared / PAGE_TOKENS { *prefix } else { 100 + row };
            (0..positions.end.div_ceil(PAGE_TOKENS)).map(|page| PageId(owner(page) << 16 | page)).collect()
        };
        let tables: Vec<Vec<PageId>> = (0..).zip(rows).map(table).collect();
        let mut readers = Vec::new();
        for ((.., positions), pages) in rows.iter().zip(&tables) {
            let span = RowSpan { start: positions.start, len: positions.len() as u32, ..RowSpan::default() };
            readers.push(Reader { span, lowest: span.start, adapter: None, pages });
        }
        assert!(form(&mut readers, 32, slots) <= slots);
        readers.iter().map(|reader| (reader.span.shared, reader.span.group_tokens)).collect()
    }

    #[test]
    fn each_group_shares_its_prefix_up_to_the_last_whole_block() {
        let rows = [(1, 3000, 3100..3101), (2, 2100, 2200..2203), (1, 3000, 3100..3200), (2, 2100, 2100..2101)];
        let rows = [&rows[..], &rows[..1]].concat();
        assert_eq!(grouped(&rows, 99), [(2944, 2), (2944, 0), (2048, 4), (2048, 0), (0, 0)]);
        assert_eq!(grouped(&rows, 19), [(2944, 2), (2944, 0), (0, 0), (0, 0), (0, 0)]);
    }

    #[test]
    fn a_group_holds_no_more_tokens_than_a_tile() {
        let sizes: Vec<_> = grouped(&vec![(1, 2048, 2048..2057); 7], 999).iter().map(|row| row.1).collect();
        assert_eq!(sizes, [27, 0, 0, 27, 0, 0, 0]);
    }

    #[test]
    fn rows_that_share_much_more_form_their_own_group() {
        assert_eq!(best_groups(&[1, 1, 40, 40, 1], 0, 32), (80, vec![(2..5, 40)]));
        assert_eq!(best_groups(&[30, 30, 40, 40, 30], 0, 32), (150, vec![(0..6, 30)]));
    }
}
