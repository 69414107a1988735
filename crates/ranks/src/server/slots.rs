//! The host memory of a replica's ranks as one set of slots. A page is each rank's part of it in turn.

use std::sync::Arc;

use serde_bytes::ByteBuf;
use tokmill_runtime::{Slot, Slots};

use super::replica::Member;
use crate::messages::Order;

pub struct RankSlots {
    pub count: usize,
    /// Each rank, with its bytes of a page.
    pub parts: Vec<(Arc<Member>, usize)>,
}

impl Slots for RankSlots {
    fn count(&self) -> usize {
        self.count
    }

    fn page_bytes(&self) -> usize {
        self.parts.iter().map(|(_, bytes)| bytes).sum()
    }

    /// It panics if a rank has gone, since a page with a hole must not reach another worker. The engine is dead by then.
    fn read(&self, slot: Slot, mut to: &mut [u8]) {
        for (member, bytes) in &self.parts {
            let replies = member.slots.lock().expect("no rank has gone");
            let part = member.send(&Order::ReadSlot(slot)).ok().and_then(|()| replies.recv().ok());
            to.split_off_mut(..*bytes).expect("it holds a page").copy_from_slice(&part.expect("no rank has gone"));
        }
    }

    fn write(&self, slot: Slot, mut from: &[u8]) {
        for (member, bytes) in &self.parts {
            let part = ByteBuf::from(from.split_off(..*bytes).expect("it is a page"));
            // If this fails, the engine is dead, and reads no slot again.
            member.send(&Order::WriteSlot(slot, part)).ok();
        }
    }
}
