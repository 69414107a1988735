//! A loaded model: its lifetime, its adapters, and the changes of state that a trainer asks for.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tokio::runtime::Runtime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokmill::python::{Loaded, Reader};
use tokmill_engine::{AdapterSource, Control, Engine, InFlight, Parts, WeightSource};
use tokmill_frontend::limits::ATTACHED_BYTES;
use tokmill_frontend::pooling::PoolingFrontend;
use tokmill_frontend::{Frontend, ModelConfig};

use crate::error::{CLOSED, of_arguments, of_engine, parse};
use crate::threads::{claim_process, interruptible, is_forked, lock, uninterruptible};
use crate::tokenizer::Tokenizer;
use crate::{dlpack, log};

/// The most requests that are being tokenized, or wait for their pictures or grammars. Others wait as their text.
const PREPARING: usize = 256;

#[pyclass(frozen, module = "tokmill._native")]
pub struct Model(Mutex<Option<Arc<Open>>>);

pub struct Open {
    /// It is dropped first, and with it the requests, which keep the engine alive.
    runtime: Runtime,
    loaded: Loaded,
    /// A permit for each byte.
    preparing: Arc<Semaphore>,
    /// The frontend of the latest call that brought a chat template, with that template.
    other_template: Mutex<Option<(String, Arc<Frontend>)>>,
}

#[derive(IntoPyObject)]
struct Status {
    is_paused: bool,
    is_asleep: bool,
    weight_version: String,
}

#[derive(IntoPyObject)]
struct SamplingDefaults {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    max_tokens: Option<usize>,
}

impl Open {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// It keeps the requests' pictures within what the frontend takes at once.
    pub fn turn_to_prepare(&self, bytes: usize) -> impl Future<Output = Option<OwnedSemaphorePermit>> + use<> {
        let permits = bytes.clamp(ATTACHED_BYTES / PREPARING, ATTACHED_BYTES);
        let turn = self.preparing.clone().acquire_many_owned(permits as u32);
        async { turn.await.ok() }
    }

    fn text(&self) -> PyResult<&Arc<Frontend>> {
        let Reader::Text(frontend) = &self.loaded.reader else {
            let name = self.loaded.config.name();
            let remedy = "use embed, classify or score, or load it with runner=\"generate\" if it can also chat";
            return Err(PyValueError::new_err(format!("{name} is a pooling model, and writes no text; {remedy}")));
        };
        Ok(frontend)
    }

    pub fn text_with_template(&self, py: Python, template: Option<String>) -> PyResult<Arc<Frontend>> {
        let own = self.text()?;
        let Some(template) = template else { return Ok(own.clone()) };
        if let Some((_, frontend)) = lock(&self.other_template).as_ref().filter(|(known, _)| *known == template) {
            return Ok(frontend.clone());
        }
        let Loaded { stages, template_path, config, media_domains, .. } = &self.loaded;
        let config = ModelConfig { chat_template: Some(template.clone()), ..config.clone() };
        let frontend = py.detach(|| Frontend::load(template_path, config, media_domains)?(stages));
        let frontend = frontend.map_err(of_arguments)?;
        *lock(&self.other_template) = Some((template, frontend.clone()));
        Ok(frontend)
    }

    pub fn pooling(&self) -> PyResult<&Arc<PoolingFrontend>> {
        let Reader::Pooling(frontend) = &self.loaded.reader else {
            let name = self.loaded.config.name();
            let remedy = "load it with convert=\"embed\" or convert=\"classify\" to use it as one";
            return Err(PyValueError::new_err(format!("{name} writes text, and is no pooling model; {remedy}")));
        };
        Ok(frontend)
    }
}

impl Model {
    pub fn open(&self) -> PyResult<Arc<Open>> {
        claim_process()?;
        lock(&self.0).clone().ok_or_else(|| PyRuntimeError::new_err(CLOSED))
    }

    fn with_engine(
        &self,
        py: Python,
        work: impl FnOnce(&Engine) -> Result<tokmill_engine::Status, tokmill_engine::Error> + Send,
    ) -> PyResult<()> {
        let open = self.open()?;
        let engine = open.text()?.engine();
        uninterruptible(py, || work(engine))?.map(drop).map_err(of_engine)
    }
}

#[pymethods]
impl Model {
    /// `keywords` is a JSON object of the flags of `serve`. `launcher` is as in `run_command`.
    #[new]
    fn new(py: Python, keywords: &str, launcher: Vec<OsString>) -> PyResult<Self> {
        claim_process()?;
        log::collect();
        let keywords = parse(keywords).map_err(of_engine)?;
        let loaded = interruptible(py, move || tokmill::python::load(keywords, launcher))?.map_err(of_arguments)?;
        let runtime = tokmill::python::new_runtime()?;
        let preparing = Semaphore::new(ATTACHED_BYTES).into();
        Ok(Self(Mutex::new(Some(Open { runtime, loaded, preparing, other_template: Mutex::default() }.into()))))
    }

    /// Fails the open requests, and gives the memory back.
    fn close(&self, py: Python) -> PyResult<()> {
        if is_forked() {
            return Ok(());
        }
        let Some(open) = lock(&self.0).take() else { return Ok(()) };
        uninterruptible(py, || {
            open.loaded.stages.shutdown();
            drop(open);
            tokmill_engine::memory::give_back_freed();
        })
    }

    #[getter]
    fn max_model_len(&self) -> PyResult<usize> {
        Ok(match &self.open()?.loaded.reader {
            Reader::Text(frontend) => frontend.engine().info().max_model_len,
            Reader::Pooling(frontend) => frontend.pooler().max_tokens,
        })
    }

    fn tokenizer(&self) -> PyResult<Tokenizer> {
        let Loaded { reader, template_path, config, .. } = &self.open()?.loaded;
        let tokenizer = match reader {
            Reader::Text(frontend) => frontend.engine().tokenizer(),
            Reader::Pooling(frontend) => &frontend.pooler().tokenizer,
        };
        Tokenizer::new(tokenizer.clone(), template_path, config).map_err(of_arguments)
    }

    fn sampling_defaults(&self) -> PyResult<SamplingDefaults> {
        let request = self.open()?.text()?.default_settings().map_err(of_engine)?;
        Ok(SamplingDefaults {
            temperature: request.temperature,
            top_k: request.top_k,
            top_p: request.top_p,
            min_p: request.min_p,
            repetition_penalty: request.repetition_penalty,
            presence_penalty: request.presence_penalty,
            frequency_penalty: request.frequency_penalty,
            max_tokens: request.max_tokens,
        })
    }

    /// Reads a folder or a name on the hub, in place of any adapter that has this name.
    fn load_adapter(&self, py: Python, name: String, root: String) -> PyResult<()> {
        let open = self.open()?;
        let (engine, hub) = (open.text()?.engine(), open.loaded.hub.clone());
        let disabled = || PyValueError::new_err("lora_request needs a model that was loaded with enable_lora=True");
        let adapters = engine.adapters().ok_or_else(disabled)?;
        let wanted = root.clone();
        let path = interruptible(py, move || tokmill_models::resolve_adapter(&wanted, &hub))?;
        let path = path.map_err(|error| of_arguments(error.context("cannot use lora_path")))?;
        uninterruptible(py, || adapters.load(AdapterSource { name, root, path }, true))?.map_err(of_engine)
    }

    fn status(&self) -> PyResult<Status> {
        let open = self.open()?;
        open.loaded.stages.health().map_err(of_engine)?;
        let status = open.loaded.stages.engines().next().map(Engine::status).unwrap_or_default();
        let weight_version = status.weight_version.to_string();
        Ok(Status { is_paused: status.paused, is_asleep: status.is_asleep(), weight_version })
    }

    fn reset_prefix_cache(&self, py: Python) -> PyResult<()> {
        let open = self.open()?;
        let clear = |engine: &Engine| engine.change(Control::ClearCache).map(drop);
        uninterruptible(py, || open.loaded.stages.engines().try_for_each(clear))?.map_err(of_engine)
    }

    fn pause(&self, py: Python, mode: &str, clear_cache: bool) -> PyResult<()> {
        let in_flight = in_flight(mode)?;
        self.with_engine(py, |engine| engine.change(Control::Pause { in_flight, clear_cache }))
    }

    fn resume(&self, py: Python) -> PyResult<()> {
        self.with_engine(py, |engine| engine.change(Control::Resume))
    }

    fn sleep(&self, py: Python, mode: &str, park_weights: bool) -> PyResult<()> {
        let in_flight = Some(in_flight(mode)?);
        self.with_engine(py, |engine| engine.control(Control::Sleep { in_flight, park_weights }))
    }

    fn wake(&self, py: Python, weights: bool, kv: bool) -> PyResult<()> {
        self.with_engine(py, |engine| engine.control(Control::Wake(Parts { weights, kv })))
    }

    fn update_from_path(&self, py: Python, path: PathBuf, version: Option<String>) -> PyResult<()> {
        self.with_engine(py, |engine| engine.control(update(WeightSource::Path(path), version)))
    }

    /// Each tensor is a name and a DLPack capsule.
    fn update_from_tensors(
        &self,
        py: Python,
        tensors: Vec<(String, Bound<PyCapsule>)>,
        version: Option<String>,
    ) -> PyResult<()> {
        let exported = tensors.iter().map(|(name, capsule)| dlpack::Exported::read(name, capsule));
        let exported = exported.collect::<anyhow::Result<Vec<_>>>().map_err(of_arguments)?;
        self.with_engine(py, |engine| {
            let unreadable = |error| tokmill_engine::Error::Failed(format!("cannot read the tensors: {error:#}"));
            let lent = dlpack::lend(exported).map_err(unreadable)?;
            engine.control(update(WeightSource::Lent(lent), version))
        })
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // The threads that it would wait for are in the parent.
        if is_forked() {
            std::mem::forget(self.0.get_mut().map(Option::take));
        }
    }
}

fn update(source: WeightSource, version: Option<String>) -> Control {
    Control::Update { source, version, in_flight: InFlight::Keep }
}

fn in_flight(mode: &str) -> PyResult<InFlight> {
    match mode {
        "abort" => Ok(InFlight::Abort),
        "wait" => Ok(InFlight::Wait),
        "keep" => Ok(InFlight::Keep),
        _ => Err(PyValueError::new_err(format!("mode is {mode:?}; it must be abort, wait or keep"))),
    }
}
