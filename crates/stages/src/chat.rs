//! A text model, and its eyes if it has any.

use std::sync::Arc;

use anyhow::Result;
use tokmill_engine::{Engine, Error, Generation, Request};

use crate::plan::{Planner, Site};
use crate::turns::{Seat, Turn};
use crate::{Kind, Member, Vision};

pub struct Chat {
    /// Requests go through [`Self::submit`], since it may be parked.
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

    /// [`Engine::submit`], once the engine is on its device.
    pub async fn submit(&self, request: Request) -> Result<Generation, Error> {
        self.submit_in(self.seat.turn().await?, request)
    }

    /// The same for a thread that may block.
    pub fn blocking_submit(&self, request: Request) -> Result<Generation, Error> {
        self.submit_in(self.seat.blocking_turn()?, request)
    }

    fn submit_in(&self, turn: Turn, request: Request) -> Result<Generation, Error> {
        self.engine.submit(Request { hold: Some(Arc::new(turn)), ..request })
    }
}
