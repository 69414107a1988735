//! A draft head: small programs that read a target's hidden states, and guess its next tokens.
//!
//! The *projection* turns the target's values at a token into that token's *head state*, which the token's page keeps. The
//! head computes its own keys and values from those states, and only once it is to draft.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Program, TokenId, Value};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Head {
    /// The target's values that it reads. They have a row for each token.
    pub taps: Vec<Value>,
    /// From an `Op::Input` for each tap to the head state, row by row.
    pub projection: Program,
    /// It gives the logits, and its attention has a cache of its own unless it reads the target's. It is not recurrent.
    pub decoder: Program,
    pub drafting: Drafting,
    pub vocabulary: Vocabulary,
}

/// The tokens that a head may draft.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Vocabulary {
    All,
    /// The token of each logit.
    Some(Arc<[TokenId]>),
    /// Those of the `kept` clusters with the best `scores`, a value of the decoder's with the selected tokens' rows.
    /// `members` has each cluster's tokens in turn.
    Clusters {
        scores: Value,
        kept: usize,
        members: Arc<[TokenId]>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Drafting {
    /// A pass for each draft, as in MTP and EAGLE-3. At a position, the decoder embeds the token there, and its `Op::Input` is
    /// the state of the position before. So a page of its cache depends on no later token, and position 0 has no key.
    ///
    /// A decoder that [reads the target's cache](Head::reads_target_cache) makes all its passes at the newest token's
    /// position, and each embeds the latest draft.
    Chain {
        /// The decoder's value that stands in for the state of a position that the target has not computed. It has the
        /// selected tokens' rows.
        state: Value,
    },
    /// One pass for all drafts, as in DFlash and DSpark. The decoder embeds the newest token and then masks, which see each
    /// other and all earlier positions.
    Block {
        shape: BlockShape,
        /// From the `Op::Input` of a position's state to its keys and values.
        context: Program,
        /// Those, for each of the decoder's layers.
        kv: Vec<[Value; 2]>,
        /// From a token to what is added to the logits of the draft after it.
        bias: Option<Program>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockShape {
    pub mask: TokenId,
    /// The most positions in a block.
    pub size: usize,
    /// Each position gives the logits of the next. Otherwise each mask gives its own, and the newest token gives none.
    pub predicts_next: bool,
}

impl BlockShape {
    /// The positions that this many drafts take.
    pub fn positions(&self, drafts: usize) -> usize {
        drafts + usize::from(!self.predicts_next)
    }

    pub fn most_drafts(&self) -> usize {
        self.size - self.positions(0)
    }
}

/// One of a head's programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HeadPart {
    Projection,
    Decoder,
    Context,
    Bias,
}

impl Head {
    /// Each of its programs, with the values that a runner reads. The decoder's are its logits, a chain's state, and any
    /// scores of clusters.
    pub fn parts(&self) -> Vec<(HeadPart, &Program, Vec<Value>)> {
        let whole = |part, program| (part, program, vec![Program::output(program)]);
        let mut parts = vec![whole(HeadPart::Projection, &self.projection)];
        let mut decoded = vec![self.decoder.output()];
        match &self.drafting {
            Drafting::Chain { state } => decoded.push(*state),
            Drafting::Block { context, kv, bias, .. } => {
                parts.push((HeadPart::Context, context, kv.concat()));
                parts.extend(bias.iter().map(|bias| whole(HeadPart::Bias, bias)));
            }
        }
        if let Vocabulary::Clusters { scores, .. } = self.vocabulary {
            decoded.push(scores);
        }
        parts.push((HeadPart::Decoder, &self.decoder, decoded));
        parts
    }

    /// Then it has no cache, and nothing to catch up on.
    pub fn reads_target_cache(&self) -> bool {
        self.decoder.reads_target_cache()
    }

    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        self.parts().into_iter().map(|(_, program, _)| program)
    }

    /// In the same order.
    pub fn programs_mut(&mut self) -> Vec<&mut Program> {
        let mut programs = vec![&mut self.projection];
        if let Drafting::Block { context, bias, .. } = &mut self.drafting {
            programs.push(context);
            programs.extend(bias);
        }
        programs.push(&mut self.decoder);
        programs
    }

    pub fn state_width(&self) -> usize {
        self.projection.width(self.projection.output())
    }

    pub fn block(&self) -> Option<BlockShape> {
        if let Drafting::Block { shape, .. } = self.drafting { Some(shape) } else { None }
    }
}
