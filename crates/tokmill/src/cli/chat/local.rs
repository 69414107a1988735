//! Replies from a model in this process.

use std::future::poll_fn;
use std::iter;

use anyhow::Result;
use serde_json::Value;
use tokmill_engine::Finish;
use tokmill_frontend::{Conversation, Fields, Input, Kind, Query, Reply};

use super::source::{Piece, Pieces, Sampling, Source, Usage};
use crate::Model;
use crate::load::Setup;

pub struct Local {
    model: Model,
    sampling: Sampling,
}

impl Local {
    pub fn load(mut setup: Setup, sampling: Sampling) -> Result<Self> {
        setup.engine.max_num_seqs.get_or_insert(1);
        Ok(Self { model: Model::start(setup)?, sampling })
    }
}

impl Source for Local {
    fn reply(&self, messages: &[Value]) -> Pieces {
        let Sampling { temperature, max_tokens } = self.sampling;
        let input = Input::Conversation(Conversation { messages: messages.into(), ..Default::default() });
        let query = Query { input, fields: Fields { temperature, max_tokens, ..Fields::default() }, logprobs: None };
        match self.model.frontend.clone().submit(query) {
            Ok(mut reply) => Box::new(iter::from_fn(move || next_piece(&mut reply).transpose())),
            Err(error) => Box::new(iter::once(Err(error.into()))),
        }
    }
}

fn next_piece(reply: &mut Reply) -> Result<Option<Piece>> {
    let output = pollster::block_on(poll_fn(|context| reply.poll_next(context))).transpose()?;
    let usage = reply.usage();
    Ok(output.map(|output| Piece {
        reasoning: output.text_of(&Kind::Reasoning),
        text: output.text_of(&Kind::Text),
        is_cut_off: matches!(output.finish, Some(Finish::Length)),
        usage: Some(Usage {
            prompt_tokens: usage.prompt_tokens as u64,
            cached_tokens: usage.cached_tokens as u64,
            completion_tokens: usage.completion_tokens as u64,
        }),
    }))
}
