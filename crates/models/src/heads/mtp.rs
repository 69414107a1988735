//! The head that a checkpoint brings along: its first MTP layer, which is run once for each draft.

use anyhow::{Context, Result, ensure};
use tokmill_program::{Drafting, Head, Vocabulary};

use super::target::TargetModel;
use crate::families::Architecture;
use crate::layers::Builder;
use crate::tensors::Tensors;

pub fn has_mtp(architecture: &Architecture, b: &Builder) -> bool {
    !b.is_gguf() && architecture.family.mtp.is_some_and(|names| b.has(&names.marker(b)))
}

pub fn read_mtp(architecture: &Architecture, tensors: &Tensors, target: &TargetModel) -> Result<Head> {
    let Architecture { family, config, .. } = architecture;
    let names = family.mtp.with_context(|| format!("no MTP layer is read for the family {}", family.name))?;
    let mut b = Builder::new(config, tensors);
    ensure!(has_mtp(architecture, &b), "the checkpoint has no MTP layer: the tensor {} is missing", names.marker(&b));
    b.mtp_shares = Some([target.table()?, target.output()?]);
    (family.build)(config, &mut b)?;
    let state = b.hidden_states.context("the family emitted no MTP layer")?;
    tensors.check(|_| true)?;
    let (taps, projection) = target.final_state()?;
    Ok(Head { taps, projection, decoder: b.finish(), drafting: Drafting::Chain { state }, vocabulary: Vocabulary::All })
}
