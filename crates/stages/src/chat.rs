//! A text model, and its eyes if it has any.

use std::sync::Arc;

use anyhow::Result;
use tokmill_engine::{Engine, Error, Generation, Prompt, Request};

use crate::plan::{Planner, Site};
use crate::turns::Seat;
use crate::{Kind, Member, Vision};

pub struct Chat {
    /// If it [may be parked](Self::takes_turns), requests go through [`Self::submit`].
    pub engine: Engine,
    pub vision: Option<Vision>,
    seat: Seat,
}

impl Chat {
    pub(crate) fn alone(engine: Engine) -> Self {
        Self { engine, vision: None, seat: Seat::default() }
    }

    pub(crate) fn plan<'a>(
        member: &Member<'a>,
        kind: Kind,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Site) -> Result<Self> + use<'a>> {
        let vision = (kind == Kind::Vision).then(|| Vision::plan(member, planner)).transpose()?;
        let engine = planner.engine("text model", member.platform, &member.path, &member.engine)?;
        Ok(move |site: &Site| {
            let (engine, seat) = engine.start(site)?;
            Ok(Self { vision: vision.map(|start| start(site, &engine)).transpose()?, engine, seat })
        })
    }

    pub fn takes_turns(&self) -> bool {
        self.seat.is_shared()
    }

    /// [`Engine::submit_all`], in one turn of the engine on its device.
    pub async fn submit(&self, mut request: Request, prompts: Vec<Prompt>) -> Result<Vec<Generation>, Error> {
        request.hold = Some(Arc::new((self.seat.turn().await?, request.hold)));
        self.engine.submit_all(request, prompts)
    }
}
