//! Cuts a step's attention into items for the kernel. Any cut gives the same bits, so this is about speed alone.
//!
//! A tile of queries is normally one item. A tile that would keep one multiprocessor busy while the others idle is cut
//! at span boundaries, and merged afterwards. Decoding rows that share pages put their queries in one tile for the
//! shared blocks, which are then read once.

use std::cmp::Reverse;
use std::ops::Range;

use tokmill_program::{Attention, PageId};

use crate::abi::{BLOCK_KEYS, Item, Member, Merge, PAGE_TOKENS, SPAN_KEYS};

const TILE_QUERIES: u32 = 128;
const BLOCK_PAGES: usize = (BLOCK_KEYS / PAGE_TOKENS) as usize;
/// A group must save reading this many blocks of each head; below that, the extra kernels cost more than L2 hits.
const WORTH_SHARING: usize = 16;

/// A span of a step, or a part of one.
#[derive(Clone)]
pub struct Reader<'a> {
    pub row: u32,
    /// It reads the pages that a sparse policy chooses on the device, as if they were all of a row.
    pub chosen: bool,
    pub first_token: u32,
    pub positions: Range<u32>,
    /// Keys before this were stored by earlier steps.
    pub settled: u32,
    pub pages: &'a [PageId],
}

#[derive(Default)]
pub struct Plan {
    pub members: Vec<Member>,
    /// Each list is sorted by falling cost. The second runs after the first: its items resume a span.
    pub items: [Vec<Item>; 2],
    pub merges: Vec<Merge>,
}

/// What a plan may use.
#[derive(Clone, Copy)]
pub struct Room {
    pub multiprocessors: u32,
    /// For partial results.
    pub slots: u32,
}

/// Some tokens of one reader.
struct Tile<'a> {
    reader: &'a Reader<'a>,
    positions: Range<u32>,
    first_member: u32,
    /// Keys before this are left to a group.
    shared: u32,
}

struct Planner {
    plan: Plan,
    window: u32,
    free_slots: Range<u32>,
}

pub fn plan(readers: &[Reader], shape: &Attention, room: Room) -> Plan {
    let tile_tokens = TILE_QUERIES / (shape.heads / shape.kv_heads) as u32;
    let mut planner = Planner { plan: Plan::default(), window: window(shape), free_slots: 0..room.slots };
    // Rows that share pages end up next to each other.
    let mut readers: Vec<&Reader> = readers.iter().collect();
    readers.sort_by_key(|reader| (reader.positions.len() > 1, reader.pages));
    let mut tiles = Vec::new();
    for reader in readers {
        for first in reader.positions.clone().step_by(tile_tokens as usize) {
            let positions = first..reader.positions.end.min(first + tile_tokens);
            let members = &mut planner.plan.members;
            tiles.push(Tile { reader, positions: positions.clone(), first_member: members.len() as u32, shared: 0 });
            let token = |position| reader.first_token + position - reader.positions.start;
            members.extend(positions.map(|position| Member { token: token(position), position, first_slot: 0 }));
        }
    }
    if shape.window.is_none() {
        let decoding = tiles.iter().take_while(|tile| tile.reader.positions.len() == 1).count();
        planner.share(&mut tiles[..decoding], tile_tokens as usize);
    }

    let blocks = |keys: Range<u32>| (keys.end - keys.start).div_ceil(BLOCK_KEYS);
    let grouped = planner.plan.items[0].iter().map(|item| item.first_key..item.end_key);
    let total: u32 = tiles.iter().map(|tile| planner.keys(tile)).chain(grouped).map(blocks).sum();
    let fair_share = total * shape.kv_heads as u32 / room.multiprocessors;
    // Cutting spares a tile at most all but one span, which must outweigh the merge.
    let too_long = (fair_share / 2).max(SPAN_KEYS / BLOCK_KEYS + 2);
    tiles.sort_by_key(|tile| Reverse(blocks(planner.keys(tile))));
    for tile in &tiles {
        let keys = planner.keys(tile);
        let cut = tile.shared > 0 || blocks(keys.clone()) > too_long && planner.reserve(tile);
        planner.add(tile, keys, cut);
    }
    for items in &mut planner.plan.items {
        items.sort_by_key(|item| Reverse(blocks(item.first_key..item.end_key)));
    }
    planner.plan
}

/// As the kernel takes it: a key is seen if it is fewer than this many positions before the query.
pub fn window(shape: &Attention) -> u32 {
    shape.window.unwrap_or(usize::MAX).min(1 << 31) as u32
}

/// The whole blocks that two decoding rows share before their own tokens.
fn shared_blocks(a: &Reader, b: &Reader) -> usize {
    let blocks = a.pages.chunks_exact(BLOCK_PAGES).zip(b.pages.chunks_exact(BLOCK_PAGES));
    blocks.take((a.positions.start.min(b.positions.start) / BLOCK_KEYS) as usize).take_while(|(a, b)| a == b).count()
}

impl Planner {
    /// The keys that are left to a tile itself, from the start of a block.
    fn keys(&self, tile: &Tile) -> Range<u32> {
        let first_seen = (tile.positions.start + 1).saturating_sub(self.window);
        tile.shared.max(first_seen / BLOCK_KEYS * BLOCK_KEYS)..tile.positions.end
    }

    /// Gives each of a tile's tokens a slot for every span that it sees, and a merge. Fails if slots have run out.
    fn reserve(&mut self, tile: &Tile) -> bool {
        let keys = self.keys(tile);
        let first_span = keys.start / SPAN_KEYS;
        let spans = keys.end.div_ceil(SPAN_KEYS) - first_span;
        if spans as usize * tile.positions.len() > self.free_slots.len() {
            return false;
        }
        for member in &mut self.plan.members[tile.first_member as usize..][..tile.positions.len()] {
            member.first_slot = self.free_slots.start.wrapping_sub(first_span);
            self.plan.merges.push(Merge { token: member.token, first_slot: self.free_slots.start, spans });
            self.free_slots.start += spans;
        }
        true
    }

    /// Adds a tile's queries against `keys`: as one item, or as one for each span.
    fn add(&mut self, tile: &Tile, keys: Range<u32>, cut: bool) {
        let item = Item {
            row: tile.reader.row,
            chosen: tile.reader.chosen.into(),
            first_member: tile.first_member,
            members: tile.positions.len() as u32,
            seen_from: tile.positions.end.saturating_sub(self.window),
            seen_to: tile.positions.start + 1,
            settled: tile.reader.settled,
            ..Item::default()
        };
        self.push(item, keys, cut);
    }

    fn push(&mut self, item: Item, keys: Range<u32>, cut: bool) {
        let mut first_key = keys.start;
        while first_key < keys.end {
            let end_key = if cut { keys.end.min((first_key + 1).next_multiple_of(SPAN_KEYS)) } else { keys.end };
            // Without a window, only a shared prefix makes an item start inside a span.
            let resumes = item.seen_from == 0 && !first_key.is_multiple_of(SPAN_KEYS);
            let item = Item { first_key, end_key, saves: cut.into(), resumes: resumes.into(), ..item };
            self.plan.items[usize::from(resumes)].push(item);
            first_key = end_key;
        }
    }

    /// Finds groups among decoding rows, sorted by their pages. Rows that share more than all of them do may form
    /// groups of their own instead, whichever saves more.
    fn share(&mut self, tiles: &mut [Tile], tile_tokens: usize) {
        let common: Vec<usize> = tiles.windows(2).map(|pair| shared_blocks(pair[0].reader, pair[1].reader)).collect();
        for (range, blocks) in best_groups(&common, 0, tile_tokens).1 {
            for group in tiles[range].chunks_mut(tile_tokens).filter(|group| group.len() > 1) {
                let slots: u32 = group.iter().map(|tile| tile.positions.end.div_ceil(SPAN_KEYS)).sum();
                if slots as usize > self.free_slots.len() {
                    continue;
                }
                let shared = blocks as u32 * BLOCK_KEYS;
                for tile in group.iter_mut() {
                    self.reserve(tile);
                    tile.shared = shared;
                }
                let (row, settled) = (group[0].reader.row, group[0].reader.settled);
                let (first_member, members) = (group[0].first_member, group.len() as u32);
                self.push(
                    Item { row, first_member, members, seen_to: shared, settled, ..Item::default() },
                    0..shared,
                    true,
                );
            }
        }
    }
}

/// The blocks saved by the best grouping of rows `first..=first + common.len()`, and each group with the blocks that it
/// shares. `common[i]` is what row `first + i` shares with the next.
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
mod tests;
