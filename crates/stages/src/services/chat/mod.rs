//! A text model, and its vision encoder if it has one.

mod cache;
mod cropper;
mod positions;
mod tower;
mod vision;

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_engine::{Config, Engine, Error, Generation, Prompt, Request};
use tokmill_models::parts::{self, Kind};

use self::cropper::Cropper;
use self::tower::Tower;
pub use self::vision::{MAX_PICTURES, PreparedPicture, VisionEncoder};
use crate::execution::Residency;
use crate::memory_plan::{Allocation, Planner};
use crate::spec::ModelSpec;

pub struct Chat {
    /// If it [may be parked](Self::may_be_parked), requests go through [`Self::submit`].
    pub engine: Engine,
    pub vision: Option<VisionEncoder>,
    residency: Residency,
}

impl Chat {
    pub(crate) fn alone(engine: Engine) -> Self {
        Self { engine, vision: None, residency: Residency::default() }
    }

    pub(crate) fn plan<'a>(
        spec: &ModelSpec<'a>,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Allocation) -> Result<Self> + use<'a>> {
        let vision = (spec.kind == Kind::Vision).then(|| parts::vision(&spec.path, &spec.processor_overrides));
        let vision = vision.transpose()?;
        let longest_embedding = vision.as_ref().map_or(0, |(vision, _)| Cropper::new(&vision.processing).most_tokens());
        let config = Config { longest_embedding, ..spec.engine.clone() };
        let mut engine = planner.engine("text model", spec.platform, &spec.path, &config)?;
        let context = engine.prepared.context();
        let tower = vision.map(|vision| Tower::plan(spec, vision, context, planner)).transpose()?;
        let sleep_mode = spec.engine.sleep_mode;
        Ok(move |allocation: &Allocation| {
            let tower = tower.map(|start| start(allocation)).transpose()?;
            engine.prepared.companion = tower.clone().filter(|_| sleep_mode).map(|tower| tower as _);
            let (engine, residency) = engine.start(allocation)?;
            ensure!(
                !(sleep_mode && residency.is_shared()),
                "--enable-sleep-mode needs the text model and its vision tower to fit on the device together; \
                 lower max_pixels in --mm-processor-kwargs, or add --language-model-only"
            );
            let vision = tower.map(|tower| VisionEncoder::new(tower, &engine)).transpose()?;
            Ok(Self { engine, vision, residency })
        })
    }

    pub fn may_be_parked(&self) -> bool {
        self.residency.is_shared()
    }

    /// [`Engine::submit_all`], once the engine is on its device. It stays there until it has finished.
    pub async fn submit(&self, mut request: Request, prompts: Vec<Prompt>) -> Result<Vec<Generation>, Error> {
        request.hold = Some(Arc::new((self.residency.acquire().await?, request.hold)));
        self.engine.submit_all(request, prompts)
    }
}
