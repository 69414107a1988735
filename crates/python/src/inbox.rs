//! The open requests of one call, or of one `AsyncLLM`, and the updates that Python has not come for yet.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex};

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use tokio::sync::Notify;
use tokmill_engine::Error;

use crate::error::of_engine;
use crate::generate::Running;
use crate::model::Model;
use crate::pool;
use crate::threads::{is_forked, lock, wait_for};
use crate::update::Update;

/// Python gives each request a key, which is new to this inbox.
#[pyclass(frozen, module = "tokmill._native")]
pub struct Inbox {
    model: Py<Model>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_changed: Condvar,
}

#[derive(Default)]
struct State {
    open: HashMap<u64, Arc<Signals>>,
    updates: Vec<(u64, Result<Update, Error>)>,
    is_closed: bool,
}

#[derive(Default)]
struct Signals {
    /// The request ends with what it has.
    abort: Notify,
    /// Nobody reads it any more.
    cancel: Notify,
}

/// A request's way to the inbox. Its last word is always sent, also if its task is dropped or panics.
struct Sender {
    key: u64,
    shared: Arc<Shared>,
    signals: Arc<Signals>,
}

#[derive(IntoPyObject)]
enum Message {
    Update(Update),
    Failure(Py<PyBaseException>),
}

impl Sender {
    fn send(&self, update: Result<Update, Error>) {
        let mut state = lock(&self.shared.state);
        let is_open = match update {
            Ok(Update { finished: false, .. }) => state.open.contains_key(&self.key),
            _ => state.open.remove(&self.key).is_some(),
        };
        if is_open {
            state.updates.push((self.key, update));
            self.shared.has_changed.notify_one();
        }
    }

    /// Sends the result of the work, unless it is cancelled first.
    async fn finish_with(&self, work: impl Future<Output = Result<Update, Error>>) {
        tokio::select! {
            biased;
            () = self.signals.cancel.notified() => {}
            last = work => self.send(last),
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let is_panic = std::thread::panicking();
        self.send(Err(if is_panic { Error::Failed("the request panicked".into()) } else { Error::ShuttingDown }));
    }
}

impl Inbox {
    fn open(&self, key: u64) -> Sender {
        let signals = Arc::<Signals>::default();
        lock(&self.shared.state).open.insert(key, signals.clone());
        Sender { key, shared: self.shared.clone(), signals }
    }
}

#[pymethods]
impl Inbox {
    #[new]
    fn new(model: Py<Model>) -> Self {
        Self { model, shared: Arc::default() }
    }

    /// Without `streams`, the request has one update, at its end.
    fn generate(&self, py: Python, key: u64, json: String, streams: bool, template: Option<String>) -> PyResult<()> {
        let model = self.model.get().open()?;
        let frontend = model.text_with_template(py, template)?;
        let (sender, turn) = (self.open(key), model.turn_to_prepare(json.len()));
        model.spawn(async move {
            let work = async {
                let turn = turn.await;
                let running = Running::start(frontend, json).await?;
                drop(turn);
                running.read(&sender.signals.abort, streams.then_some(|update| sender.send(Ok(update)))).await
            };
            sender.finish_with(work).await;
        });
        Ok(())
    }

    fn pool(&self, key: u64, json: String) -> PyResult<()> {
        let model = self.model.get().open()?;
        let frontend = model.pooling()?.clone();
        let (sender, turn) = (self.open(key), model.turn_to_prepare(json.len()));
        model.spawn(async move {
            let work = async {
                let turn = turn.await;
                let prepared = pool::prepare(frontend.clone(), json).await?;
                drop(turn);
                pool::run(&frontend, prepared).await
            };
            sender.finish_with(work).await;
        });
        Ok(())
    }

    /// Blocks until there are updates, each with its request's key. There are none once the inbox is closed.
    fn wait(&self, py: Python) -> PyResult<Vec<(u64, Message)>> {
        let Shared { state, has_changed } = &*self.shared;
        let updates = wait_for(py, |patience| {
            let is_idle = |state: &mut State| state.updates.is_empty() && !state.is_closed;
            let (mut state, _) = has_changed.wait_timeout_while(lock(state), patience, is_idle).ok()?;
            (!is_idle(&mut state)).then(|| std::mem::take(&mut state.updates))
        })?;
        let failure = |error| Message::Failure(of_engine(error).into_value(py));
        Ok(updates.into_iter().map(|(key, update)| (key, update.map_or_else(failure, Message::Update))).collect())
    }

    /// Ends a reply with what it has.
    fn abort(&self, key: u64) {
        lock(&self.shared.state).open.get(&key).inspect(|signals| signals.abort.notify_one());
    }

    /// Ends a request with no further update.
    fn cancel(&self, key: u64) {
        lock(&self.shared.state).open.remove(&key).inspect(|signals| signals.cancel.notify_one());
    }

    /// Cancels every request.
    fn close(&self) {
        // A thread that the fork left behind may hold the lock.
        if is_forked() {
            return;
        }
        let mut state = lock(&self.shared.state);
        state.is_closed = true;
        state.open.drain().for_each(|(_, signals)| signals.cancel.notify_one());
        self.shared.has_changed.notify_all();
    }
}
