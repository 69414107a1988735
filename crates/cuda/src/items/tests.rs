use super::*;

const SHAPE: Attention = Attention { heads: 32, kv_heads: 8, head_dim: 128, scale: 1.0, window: None };
const ROOM: Room = Room { multiprocessors: 132, slots: 4096 };

/// For each row: the id of its prefix, the prefix's tokens, and the positions to compute.
type Rows = [(u32, u32, Range<u32>)];

/// Plans the rows, and checks that every token's items cover the keys that it sees exactly once, in its own pages.
fn checked_plan(rows: &Rows, shape: &Attention, room: Room) -> Plan {
    let table = |(row, (prefix, shared, positions)): (u32, &(u32, u32, Range<u32>))| {
        let owner = |page| if page < shared / PAGE_TOKENS { *prefix } else { 100 + row };
        (0..positions.end.div_ceil(PAGE_TOKENS)).map(|page| PageId(owner(page) << 16 | page)).collect()
    };
    let tables: Vec<Vec<PageId>> = (0..).zip(rows).map(table).collect();
    let (mut readers, mut tokens) = (Vec::new(), Vec::new());
    for ((row, (.., positions)), pages) in (0..).zip(rows).zip(&tables) {
        readers.push(Reader {
            row,
            chosen: false,
            first_token: tokens.len() as u32,
            positions: positions.clone(),
            settled: 0,
            pages,
        });
        tokens.extend(positions.clone().map(|position| (row as usize, position, Vec::new())));
    }
    let plan = plan(&readers, shape, room);
    for item in plan.items.iter().flatten() {
        assert!(item.members * 4 <= TILE_QUERIES && item.first_key.is_multiple_of(BLOCK_KEYS));
        for member in &plan.members[item.first_member as usize..][..item.members as usize] {
            let (row, position, items) = &mut tokens[member.token as usize];
            let pages = (item.first_key / PAGE_TOKENS) as usize..item.end_key.div_ceil(PAGE_TOKENS) as usize;
            assert_eq!(tables[*row][pages.clone()], tables[item.row as usize][pages]);
            assert_eq!(member.position, *position);
            assert!(item.saves == 0 || member.first_slot.wrapping_add(item.first_key / SPAN_KEYS) < room.slots);
            items.push(*item);
        }
    }
    for (token, (_, position, mut items)) in (0..).zip(tokens) {
        items.sort_by_key(|item| item.first_key);
        assert!(items[0].first_key <= (position + 1).saturating_sub(window(shape)) && items[0].resumes == 0);
        assert!(items[items.len() - 1].end_key > position);
        for pair in items.windows(2) {
            assert_eq!(pair[0].end_key, pair[1].first_key);
            assert_eq!(pair[1].resumes == 1, !pair[1].first_key.is_multiple_of(SPAN_KEYS));
        }
        let spans = plan.merges.iter().find(|merge| merge.token == token).map_or(0, |merge| merge.spans);
        assert_eq!(spans as usize, items.iter().filter(|item| item.saves == 1 && item.resumes == 0).count());
    }
    plan
}

fn keys_read(plan: &Plan) -> u32 {
    plan.items.iter().flatten().map(|item| item.end_key - item.first_key).sum()
}

#[test]
fn a_lone_long_row_is_spread_over_its_spans() {
    assert_eq!(checked_plan(&[(0, 0, 8000..8001)], &SHAPE, ROOM).items[0].len(), 8);
}

#[test]
fn a_full_batch_needs_no_merge() {
    assert!(checked_plan(&vec![(0, 0, 2000..2001); 256], &SHAPE, ROOM).merges.is_empty());
}

#[test]
fn each_group_reads_its_prefix_once_up_to_the_last_whole_block() {
    let rows: Vec<_> =
        (0..20).map(|row| if row % 2 == 0 { (1, 3000, 3100..3101) } else { (2, 600, 700..701) }).collect();
    let own = 10 * (3101 - 2944) + 10 * (701 - 512);
    assert_eq!(keys_read(&checked_plan(&rows, &SHAPE, ROOM)), 2944 + 512 + own);
}

#[test]
fn rows_that_share_much_more_form_their_own_group() {
    assert_eq!(best_groups(&[1, 1, 40, 40, 1], 0, 32), (80, vec![(2..5, 40)]));
    assert_eq!(best_groups(&[30, 30, 40, 40, 30], 0, 32), (150, vec![(0..6, 30)]));
}

#[test]
fn mixed_steps_are_covered_with_any_window_and_any_room() {
    let mut rows = vec![(1, 2048, 2048..2049); 35];
    rows.extend([(0, 0, 0..700), (1, 2048, 2048..2100), (0, 0, 9000..9040), (0, 0, 0..1), (0, 0, 5119..5120)]);
    for window in [None, Some(1), Some(200), Some(4096)] {
        for slots in [0, 7, 100, 4096] {
            checked_plan(&rows, &Attention { window, ..SHAPE }, Room { slots, ..ROOM });
        }
    }
}
