//! `tokmill doctor`.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::HumanBytes;

use crate::platform::{self, PLATFORMS};

pub fn run() -> Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "tokmill {}\n", env!("CARGO_PKG_VERSION"))?;
    for platform in PLATFORMS.all() {
        match platform.probe() {
            Ok(device) => {
                let free = HumanBytes(device.free_memory);
                let total = HumanBytes(device.total_memory);
                let memory = if total.0 > 0 { format!("{free} free of {total}") } else { "unknown".into() };
                let condition = if platform.is_emulated() { ", but only if --platform names it" } else { "" };
                writeln!(out, "{}: available{condition}", platform.name())?;
                writeln!(out, "  device: {}\n  memory: {memory}\n", device.description)?;
            }
            Err(why) => {
                let hardware = if why.hardware_present { ", though this machine has the hardware" } else { "" };
                writeln!(out, "{}: unavailable{hardware}", platform.name())?;
                writeln!(out, "  why: {}\n  to fix: {}\n", why.reason, why.remedy)?;
            }
        }
    }
    let chosen = platform::choose(PLATFORMS, None, None, drop)?;
    Ok(writeln!(out, "Models will run on {} unless --platform names another.", chosen.name())?)
}
