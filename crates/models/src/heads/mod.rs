//! Draft heads: a file for each kind, which reads its tensors and checks that it fits the target.

mod assistant;
mod dflash;
mod eagle3;
mod kind;
mod mtp;
mod target;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tokmill_program::Head;

pub(crate) use self::dflash::MASK_FILE;
pub use self::kind::{HeadMethod, is_head};
pub(crate) use self::mtp::{has_mtp, read_mtp};
pub(crate) use self::target::TargetModel;
use crate::files::Json;

/// The head in a folder. `asked` is the method that it must be of.
pub(crate) fn read(folder: &Path, asked: Option<HeadMethod>, target: &TargetModel) -> Result<Head> {
    ensure!(folder.is_dir(), "it is a file, and heads are read from a folder with config.json and safetensors");
    let json = Json::read(&folder.join("config.json"))?;
    let method = match (HeadMethod::of(&json)?, asked) {
        // DSpark's authors publish their DFlash heads as DSpark without its bias.
        (Some(HeadMethod::DSpark), Some(HeadMethod::DFlash)) if !dflash::has_bias(&json)? => HeadMethod::DSpark,
        (Some(own), Some(asked)) if own != asked => bail!("its method is {own}, but {asked} was asked for"),
        (own, asked) => own.or(asked).context("config.json is not that of a head")?,
    };
    match method {
        HeadMethod::Mtp => assistant::read(folder, &json, target),
        HeadMethod::Eagle3 => eagle3::read(folder, kind::flatten(json)?, target),
        HeadMethod::DFlash | HeadMethod::DSpark => dflash::read(folder, kind::flatten(json)?, method, target),
    }
}
