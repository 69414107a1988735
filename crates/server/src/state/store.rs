//! The responses that are kept for `previous_response_id`, item references and GET. They live in memory alone.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use tokmill_engine::Tenant;

/// Roughly what the maps and an allocation add to each entry, and to each of its items.
const ENTRY_BYTES: usize = 1024;
const ITEM_BYTES: usize = 48;

/// All as JSON text.
pub struct Stored {
    pub response: Vec<u8>,
    /// The whole conversation before the response, so that it outlives the responses that it continues.
    pub input: Vec<Arc<str>>,
    /// With each item's id.
    pub output: Vec<(String, Arc<str>)>,
}

impl Stored {
    pub fn items(&self) -> impl Iterator<Item = &Arc<str>> {
        self.input.iter().chain(self.output.iter().map(|(_, item)| item))
    }

    /// An upper bound: the turns of a conversation share their items.
    fn bytes(&self) -> usize {
        ENTRY_BYTES + self.response.len() + self.items().map(|item| item.len() + ITEM_BYTES).sum::<usize>()
    }
}

/// A store for each tenant, with an equal share of the memory, so that none can push out another's responses.
pub struct Stores {
    share: usize,
    by_tenant: Mutex<HashMap<[u8; 32], Arc<Store>>>,
}

impl Stores {
    pub fn new(bytes: usize, tenants: usize) -> Self {
        Self { share: bytes / tenants.max(1), by_tenant: Mutex::default() }
    }

    pub fn of(&self, tenant: Tenant) -> Arc<Store> {
        let mut stores = self.by_tenant.lock().expect("no lookup panics");
        let new = || Arc::new(Store { capacity: self.share, entries: Mutex::default() });
        stores.entry(tenant.0).or_insert_with(new).clone()
    }
}

pub struct Store {
    pub capacity: usize,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// With each one's key in `by_age`.
    by_id: HashMap<String, (u64, Arc<Stored>)>,
    by_age: BTreeMap<u64, String>,
    bytes: usize,
}

impl Entries {
    fn remove(&mut self, id: &str) -> bool {
        let Some((age, stored)) = self.by_id.remove(id) else { return false };
        self.by_age.remove(&age);
        self.bytes -= stored.bytes();
        true
    }
}

impl Store {
    pub fn get(&self, id: &str) -> Option<Arc<Stored>> {
        Some(self.entries.lock().expect("no lookup panics").by_id.get(id)?.1.clone())
    }

    /// Returns whether it was there.
    pub fn remove(&self, id: &str) -> bool {
        self.entries.lock().expect("no lookup panics").remove(id)
    }

    /// The oldest responses make way for it. Returns false if it is larger than the whole store.
    pub fn insert(&self, id: String, stored: Stored) -> bool {
        let bytes = stored.bytes();
        let mut entries = self.entries.lock().expect("no lookup panics");
        entries.remove(&id);
        if bytes > self.capacity {
            return false;
        }
        while entries.bytes + bytes > self.capacity {
            let (_, oldest) = entries.by_age.pop_first().expect("the bytes belong to entries");
            entries.remove(&oldest);
        }
        let age = entries.by_age.last_key_value().map_or(0, |(newest, _)| newest + 1);
        entries.by_age.insert(age, id.clone());
        entries.by_id.insert(id, (age, Arc::new(stored)));
        entries.bytes += bytes;
        true
    }
}
