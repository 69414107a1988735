//! The adapters that requests may name, and which of them are in host memory.
//!
//! Files are read on the caller's thread, so no step waits for them. A request keeps the weights that it began with,
//! whatever becomes of their name.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Result, ensure};
use tokmill_models::BaseModel;
use tokmill_program::Adapter;
use tokmill_runtime::AdapterLimits;
use tokmill_scheduler::NamedAdapter;

use crate::error::{Error, lock};
use crate::settings::{AdapterSource, LoraConfig};

const MAX_NAME_BYTES: usize = 512;

pub struct Adapters {
    limits: AdapterLimits,
    /// The most that [`State::kept`] holds.
    capacity: usize,
    default: Option<NamedAdapter>,
    /// It follows the engine's weights.
    base: Mutex<Arc<BaseModel>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    entries: Vec<Arc<Entry>>,
    /// What keeps adapters in host memory, with their ids. The least recently used is first.
    kept: VecDeque<(u64, Arc<Adapter>)>,
    last_id: u64,
}

struct Entry {
    source: AdapterSource,
    id: u64,
    digest: [u8; 32],
    /// Locked while they are read again, so that is done once.
    weights: Mutex<Weak<Adapter>>,
}

impl State {
    fn find(&self, name: &str) -> Option<&Arc<Entry>> {
        self.entries.iter().find(|entry| entry.source.name == name)
    }

    fn check_free(&self, name: &str, may_replace: bool) -> Result<(), Error> {
        if may_replace || self.find(name).is_none() {
            return Ok(());
        }
        let message = format!("the adapter {name:?} has already been loaded; unload it, or set load_inplace");
        Err(Error::invalid("lora_name", message))
    }

    fn add(&mut self, source: AdapterSource, weights: Adapter, capacity: usize) {
        self.last_id += 1;
        let (id, digest, weights) = (self.last_id, weights.digest, Arc::new(weights));
        self.entries.push(Arc::new(Entry { source, id, digest, weights: Arc::downgrade(&weights).into() }));
        self.keep(id, weights, capacity);
    }

    fn remove(&mut self, name: &str) -> bool {
        let Some(id) = self.find(name).map(|entry| entry.id) else { return false };
        self.entries.retain(|entry| entry.id != id);
        self.kept.retain(|(kept, _)| *kept != id);
        true
    }

    fn keep(&mut self, id: u64, weights: Arc<Adapter>, capacity: usize) {
        self.kept.retain(|(kept, _)| *kept != id);
        self.kept.push_back((id, weights));
        self.kept.drain(..self.kept.len().saturating_sub(capacity));
    }
}

impl Adapters {
    /// Reads those that the settings name.
    pub(crate) fn new(config: &LoraConfig, base: BaseModel) -> Result<Self> {
        let read = |source: &AdapterSource| base.read_adapter(&source.path, config.max_lora_rank.unwrap_or(usize::MAX));
        let capacity = config.max_cpu_loras.unwrap_or(usize::MAX);
        let mut state = State::default();
        let mut default = None;
        let mut largest_rank = 0;
        if let Some(source) = &config.default {
            let weights = Arc::new(read(source)?);
            largest_rank = weights.rank();
            state.last_id += 1;
            default = Some(NamedAdapter { name: source.name.as_str().into(), id: state.last_id, weights });
        }
        for source in &config.modules {
            check_name(&source.name)?;
            ensure!(state.find(&source.name).is_none(), "two adapters are named {:?}; rename one", source.name);
            let weights = read(source)?;
            largest_rank = largest_rank.max(weights.rank());
            state.add(source.clone(), weights, capacity);
        }
        let limits = config.limits(largest_rank)?;
        Ok(Self { limits, capacity, default, base: Mutex::new(base.into()), state: state.into() })
    }

    pub fn limits(&self) -> AdapterLimits {
        self.limits
    }

    /// That of the requests that name none.
    pub fn default(&self) -> Option<&NamedAdapter> {
        self.default.as_ref()
    }

    /// In the order of their loading.
    pub fn list(&self) -> Vec<AdapterSource> {
        lock(&self.state).entries.iter().map(|entry| entry.source.clone()).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        lock(&self.state).find(name).is_some()
    }

    /// Whether an adapter may be loaded under this name. It can be asked before any download.
    pub fn check_new_name(&self, name: &str, may_replace: bool) -> Result<(), Error> {
        check_name(name)?;
        lock(&self.state).check_free(name, may_replace)
    }

    /// Reads an adapter, and then gives it its name. If that fails, an adapter that it was to replace stays.
    pub fn load(&self, source: AdapterSource, may_replace: bool) -> Result<(), Error> {
        self.check_new_name(&source.name, may_replace)?;
        let weights = self.read(&source).map_err(|error| Error::invalid("lora_path", format!("{error:#}")))?;
        let mut state = lock(&self.state);
        state.check_free(&source.name, may_replace)?;
        state.remove(&source.name);
        state.add(source, weights, self.capacity);
        Ok(())
    }

    /// Returns whether there was one of this name.
    pub fn unload(&self, name: &str) -> bool {
        lock(&self.state).remove(name)
    }

    /// It blocks while one that has left host memory is read again.
    pub fn get(&self, name: &str) -> Result<Option<NamedAdapter>, Error> {
        let Some(entry) = lock(&self.state).find(name).cloned() else { return Ok(None) };
        let mut known = lock(&entry.weights);
        let weights = known.upgrade().map_or_else(|| self.read_again(&entry), Ok)?;
        *known = Arc::downgrade(&weights);
        let mut state = lock(&self.state);
        if state.find(name).is_some_and(|now| now.id == entry.id) {
            state.keep(entry.id, weights.clone(), self.capacity);
        }
        Ok(Some(NamedAdapter { name: name.into(), id: entry.id, weights }))
    }

    pub(crate) fn set_base(&self, base: BaseModel) {
        *lock(&self.base) = base.into();
    }

    fn read(&self, source: &AdapterSource) -> Result<Adapter> {
        let base = lock(&self.base).clone();
        base.read_adapter(&source.path, self.limits.rank)
    }

    fn read_again(&self, Entry { source, digest, .. }: &Entry) -> Result<Arc<Adapter>, Error> {
        let read = self.read(source).inspect_err(|error| tracing::warn!("{error:#}"));
        read.ok().filter(|weights| weights.digest == *digest).map(Arc::new).ok_or_else(|| {
            Error::Conflict(format!(
                "the adapter {:?} has left host memory, and its files have changed or gone since; load it again, or \
                 raise --max-cpu-loras",
                source.name
            ))
        })
    }
}

/// Routers split the metric's lists of names at commas.
fn check_name(name: &str) -> Result<(), Error> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(|c: char| c == ',' || c.is_control()) {
        return Ok(());
    }
    let message = format!("an adapter's name must have 1 to {MAX_NAME_BYTES} bytes, and no comma or control character");
    Err(Error::invalid("lora_name", message))
}
