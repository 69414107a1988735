//! A text model, and its vision encoder if it has one.

mod vision;

use std::sync::Arc;

use anyhow::Result;
use tokmill_engine::{Engine, Error, Generation, Prompt, Request};
use tokmill_models::parts::Kind;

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
        kind: Kind,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Allocation) -> Result<Self> + use<'a>> {
        let vision = (kind == Kind::Vision).then(|| VisionEncoder::plan(spec, planner)).transpose()?;
        let engine = planner.engine("text model", spec.platform, &spec.path, &spec.engine)?;
        Ok(move |allocation: &Allocation| {
            let (engine, residency) = engine.start(allocation)?;
            let vision = vision.map(|start| start(allocation, &engine)).transpose()?;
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
