//! A profile of the step loop and the device, in the Chrome trace format that Perfetto opens.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;
use tokmill_runtime::{KernelTime, Step};

/// Recording stops here, so that a forgotten profile cannot fill the memory.
const MAX_SLICES: usize = 1_000_000;

#[derive(Clone, Copy, Debug)]
pub(super) struct StepSize {
    rows: usize,
    tokens: usize,
}

impl StepSize {
    pub fn of(step: &Step) -> Self {
        Self { rows: step.spans.len(), tokens: step.spans.iter().map(|span| span.len).sum() }
    }
}

#[derive(Debug)]
struct Slice {
    name: &'static str,
    start: Duration,
    duration: Duration,
    /// 0 is the step loop, and the rest are the device's.
    track: usize,
    step: Option<StepSize>,
}

#[derive(Debug)]
pub struct Trace {
    began: Instant,
    /// When the step loop's latest slice ended.
    lap: Duration,
    /// When each device track is free again. Slices on one track must not overlap, and kernels may.
    tracks: Vec<Duration>,
    slices: Vec<Slice>,
}

impl Trace {
    pub(super) fn new() -> Self {
        Self { began: Instant::now(), lap: Duration::ZERO, tracks: Vec::new(), slices: Vec::new() }
    }

    /// Names what the step loop has done since the last lap.
    pub(super) fn lap(&mut self, name: &'static str, step: Option<StepSize>) {
        let start = std::mem::replace(&mut self.lap, self.began.elapsed());
        self.push(Slice { name, start, duration: self.lap - start, track: 0, step });
    }

    pub(super) fn kernels(&mut self, kernels: Vec<KernelTime>) {
        for KernelTime { name, start, duration } in kernels {
            let track = self.tracks.iter().position(|&free| free <= start).unwrap_or_else(|| {
                self.tracks.push(start);
                self.tracks.len() - 1
            });
            self.tracks[track] = start + duration;
            self.push(Slice { name, start, duration, track: 1 + track, step: None });
        }
    }

    fn push(&mut self, slice: Slice) {
        if self.slices.len() < MAX_SLICES {
            self.slices.push(slice);
        }
    }

    /// Writes a new file in `folder`, and returns its path.
    pub fn save(&self, folder: &Path) -> io::Result<PathBuf> {
        fs::create_dir_all(folder)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let path = folder.join(format!("tokmill-{}.trace.json", now.as_micros()));
        let mut file = BufWriter::new(File::create_new(&path)?);

        let names = (0..=self.tracks.len()).map(|track| {
            let name = if track == 0 { "host steps".into() } else { format!("device kernels {track}") };
            json!({"ph": "M", "pid": 1, "tid": track + 1, "name": "thread_name", "args": {"name": name}})
        });
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let slices = self.slices.iter().map(|slice| {
            let args = slice.step.map_or(json!({}), |step| json!({"rows": step.rows, "tokens": step.tokens}));
            let (ts, dur) = (micros(slice.start), micros(slice.duration));
            json!({"ph": "X", "pid": 1, "tid": slice.track + 1, "name": slice.name, "ts": ts, "dur": dur, "args": args})
        });
        for (index, event) in names.chain(slices).enumerate() {
            write!(file, "{}\n{event}", if index == 0 { r#"{"traceEvents": ["# } else { "," })?;
        }
        file.write_all(b"\n]}\n")?;
        file.flush()?;
        Ok(path)
    }
}
