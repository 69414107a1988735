//! Starts stages in two phases. First each tells the [`Planner`] what memory it needs. Then the devices are divided, and
//! each stage loads within its share of the [`Allocation`].

mod shares;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use tokmill_engine::{Config, Engine, Prepared};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Fusion, Platform, require_encoder};

use self::shares::Need;
use crate::execution::{Residency, Stage, Supervisor, Work};

/// Left free on a device for what its driver takes later.
const RESERVE: u64 = 1 << 30;

#[derive(Default)]
pub struct Planner<'a> {
    stages: Vec<PlannedStage<'a>>,
}

struct PlannedStage<'a> {
    /// Its place in the planner.
    index: usize,
    name: &'static str,
    platform: &'a dyn Platform,
    need: Need,
}

pub struct Allocation {
    /// By each planned stage's index.
    shares: BTreeMap<usize, Share>,
    supervisor: Arc<Supervisor>,
}

#[derive(Clone)]
struct Share {
    bytes: u64,
    residency: Residency,
}

pub struct PlannedEncoder<'a> {
    index: usize,
    name: &'static str,
    platform: &'a dyn Platform,
    program: Program,
    capacity: Extent,
}

pub struct PlannedEngine<'a> {
    index: usize,
    platform: &'a dyn Platform,
    pub prepared: Prepared,
}

impl<'a> Planner<'a> {
    /// `capacity` is the encoder's largest batch.
    pub fn encoder(
        &mut self,
        name: &'static str,
        platform: &'a dyn Platform,
        program: Program,
        capacity: Extent,
    ) -> Result<PlannedEncoder<'a>> {
        require_encoder(&program, platform)?;
        let bytes = platform.encoder_bytes(&program, &capacity).with_context(|| format!("cannot run the {name}"))?;
        let index = self.add(name, platform, Need { bytes, grows: false });
        Ok(PlannedEncoder { index, name, platform, program, capacity })
    }

    pub fn engine(
        &mut self,
        name: &'static str,
        platform: &'a dyn Platform,
        path: &Path,
        config: &Config,
    ) -> Result<PlannedEngine<'a>> {
        self.prepared_engine(name, platform, Prepared::new(path, platform, config), config)
    }

    pub fn prepared_engine(
        &mut self,
        name: &'static str,
        platform: &'a dyn Platform,
        prepared: Result<Prepared>,
        config: &Config,
    ) -> Result<PlannedEngine<'a>> {
        let cannot_run = || format!("cannot run the {name}");
        let prepared = prepared.with_context(cannot_run)?;
        let bytes = prepared.least_bytes(platform).with_context(cannot_run)?;
        let index = self.add(name, platform, Need { bytes, grows: config.pages.is_none() });
        Ok(PlannedEngine { index, platform, prepared })
    }

    fn add(&mut self, name: &'static str, platform: &'a dyn Platform, need: Need) -> usize {
        let index = self.stages.len();
        self.stages.push(PlannedStage { index, name, platform, need });
        index
    }

    /// The stages of each device get `memory_share` of it together.
    pub fn divide(mut self, memory_share: f64, supervisor: Arc<Supervisor>) -> Result<Allocation> {
        ensure!(
            memory_share > 0.0 && memory_share <= 1.0,
            "--gpu-memory-utilization is {memory_share}; it must be above 0 and at most 1"
        );
        self.stages.sort_by_key(|stage| stage.platform.name());
        let mut shares = BTreeMap::new();
        for stages in self.stages.chunk_by(|a, b| a.platform.name() == b.platform.name()) {
            let indices = stages.iter().map(|stage| stage.index);
            shares.extend(indices.zip(divide_device(stages, memory_share)?));
        }
        Ok(Allocation { shares, supervisor })
    }
}

/// A share for each of the stages, which all have one platform.
fn divide_device(stages: &[PlannedStage], memory_share: f64) -> Result<Vec<Share>> {
    let platform = stages[0].platform;
    let name = platform.name();
    let device = platform.probe().map_err(|why| anyhow!("cannot use {name}: {}; {}", why.reason, why.remedy))?;
    let free = if platform.uses_host_memory() { u64::MAX } else { device.free_memory.saturating_sub(RESERVE) };
    let budget = free.min((device.total_memory as f64 * memory_share) as u64);

    // Parking frees nothing on a device whose memory is the host's.
    let least: Vec<u64> = stages.iter().map(|stage| stage.need.bytes).collect();
    let must_fit =
        if platform.uses_host_memory() { least.iter().sum() } else { least.iter().copied().fold(0, u64::max) };
    ensure!(
        must_fit <= budget,
        "the stages need {}, and {} of the {name} device's {} may be used; raise --gpu-memory-utilization, lower \
         --max-model-len, --max-generated-image-size or max_pixels in --mm-processor-kwargs, or choose smaller models",
        describe(stages, &least),
        gib(budget),
        gib(device.total_memory)
    );

    let needs: Vec<Need> = stages.iter().map(|stage| stage.need).collect();
    let bytes = shares::divide(&needs, budget);
    let allowed = describe(stages, &bytes);
    let residencies = if bytes.iter().sum::<u64>() <= budget {
        tracing::info!("{name} memory allowed: {allowed}");
        vec![Residency::default(); bytes.len()]
    } else {
        tracing::info!("{name} memory allowed: {allowed}; that is more than {}, so idle ones are parked", gib(budget));
        Residency::shared(&bytes, budget)?
    };
    Ok(bytes.into_iter().zip(residencies).map(|(bytes, residency)| Share { bytes, residency }).collect())
}

/// Such as "denoiser 11.50 GiB, VAE 0.20 GiB".
fn describe(stages: &[PlannedStage], bytes: &[u64]) -> String {
    let each = stages.iter().zip(bytes).map(|(stage, &bytes)| format!("{} {}", stage.name, gib(bytes)));
    each.collect::<Vec<_>>().join(", ")
}

fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

impl PlannedEncoder<'_> {
    pub fn start<W: Work>(self, allocation: &Allocation) -> Result<Stage<W>> {
        let Self { index, name, platform, program, capacity } = self;
        let encoder = platform.compile_encoder(&program, &capacity, Fusion::On);
        tokmill_models::check_unchanged(&program)?;
        let encoder = Arc::new(Mutex::new(encoder.with_context(|| format!("cannot load the {name}"))?));
        let residency = allocation.shares[&index].residency.clone();
        residency.register(Box::new(encoder.clone()))?;
        Stage::start(name, encoder, capacity, residency, &allocation.supervisor)
    }
}

impl PlannedEngine<'_> {
    pub fn start(mut self, allocation: &Allocation) -> Result<(Engine, Residency)> {
        let Share { bytes, residency } = allocation.shares[&self.index].clone();
        self.prepared.allow(bytes);
        let engine = Engine::compile(self.prepared, self.platform)?;
        residency.register(Box::new(engine.clone()))?;
        Ok((engine, residency))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use tokmill_engine::{Request, SpeculativeConfig};
    use tokmill_models::testing::Tiny;
    use tokmill_program::{Format, Grid, Op, Storage, Weight};
    use tokmill_runtime::{Device, Feature, Interpreter, Options, Runner, Unavailable};

    use super::*;
    use crate::execution::SinglePass;

    /// The interpreter, on a device of 1,000 bytes, of which a model takes 400.
    struct Small {
        is_host: bool,
    }

    impl Platform for Small {
        fn name(&self) -> &'static str {
            "small"
        }

        fn features(&self) -> Vec<Feature> {
            Interpreter.features()
        }

        fn probe(&self) -> Result<Device, Unavailable> {
            let mut device = Interpreter.probe()?;
            (device.total_memory, device.free_memory) = (1000, u64::MAX);
            Ok(device)
        }

        fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
            Interpreter.compile(program, options)
        }

        fn runner_bytes(&self, _: &Program, _: &Options, _: usize) -> Result<u64> {
            Ok(400)
        }

        fn uses_host_memory(&self) -> bool {
            self.is_host
        }
    }

    fn two_engines(is_host: bool, share: f64) -> Result<Vec<(Engine, Residency)>> {
        let folder = tempfile::tempdir()?;
        let platform = Small { is_host };
        let mut planner = Planner::default();
        Tiny::default().write(folder.path())?;
        let planned =
            ["first", "second"].map(|name| planner.engine(name, &platform, folder.path(), &Config::default()));
        let allocation = planner.divide(share, Arc::default())?;
        planned.into_iter().map(|engine| engine?.start(&allocation)).collect()
    }

    /// Each engine's replies, when both are asked at once.
    fn replies(engines: &[(Engine, Residency)]) -> Vec<Vec<Option<u32>>> {
        let ask = |(engine, residency): &(Engine, Residency), seed| {
            let guard = pollster::block_on(residency.acquire()).unwrap();
            let request = Request { prompt: vec![1; 20], max_tokens: Some(5), seed: Some(seed), ..Request::default() };
            let mut reply = engine.submit(Request { hold: Some(Arc::new(guard)), ..request }).unwrap();
            std::iter::from_fn(|| reply.blocking_next()).map(|delta| delta.unwrap().token).collect::<Vec<_>>()
        };
        thread::scope(|scope| {
            let each = |engine| scope.spawn(move || (0..4).flat_map(|seed| ask(engine, seed)).collect());
            engines.iter().map(each).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    #[test]
    fn engines_that_do_not_fit_together_are_swapped_and_reply_the_same() {
        let [together, swapped] = [0.8, 0.79].map(|share| two_engines(false, share).unwrap());
        assert_eq!(replies(&swapped), replies(&together));
        let asleep = |engines: &[(Engine, Residency)]| engines.iter().filter(|it| it.0.status().is_asleep()).count();
        assert_eq!([asleep(&together), asleep(&swapped)], [0, 1]);
    }

    #[test]
    fn a_file_that_is_truncated_between_planning_and_loading_stops_the_start() {
        let folder = tempfile::tempdir().unwrap();
        let [main, draft] = ["main", "draft"].map(|name| folder.path().join(name));
        let platform = Small { is_host: false };
        for truncated in [&main, &draft] {
            for path in [&main, &draft] {
                std::fs::create_dir_all(path).unwrap();
                Tiny::default().write(path).unwrap();
            }
            let speculative = SpeculativeConfig { model: Some(draft.clone()), ..SpeculativeConfig::default() };
            let mut planner = Planner::default();
            let planned = planner.engine("text", &platform, &main, &Config { speculative, ..Config::default() });
            let allocation = planner.divide(1.0, Arc::default()).unwrap();
            std::fs::write(truncated.join("model.safetensors"), []).unwrap();
            let error = planned.unwrap().start(&allocation).err().unwrap().to_string();
            assert!(error.contains("written to") && error.contains(truncated.to_str().unwrap()), "{error}");
        }
    }

    #[test]
    fn an_encoder_whose_file_has_changed_does_not_start() {
        struct Changed([u8; 4]);
        impl AsRef<[u8]> for Changed {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        impl Storage for Changed {
            fn changed_file(&self) -> Option<&Path> {
                Some(Path::new("encoder.safetensors"))
            }
        }
        let mut program = Program::default();
        let x = program.push(Op::Input { width: 1 });
        let weight = Weight::new("weight", [1, 1], Format::F32, Arc::new(Changed([0; 4])), 0);
        program.push(Op::Linear { x, weight, bias: None });
        let capacity = Extent::new(&program, vec![vec![Grid::line(1)]]);
        let mut planner = Planner::default();
        let planned = planner.encoder("encoder", &Interpreter, program, capacity).unwrap();
        let allocation = planner.divide(1.0, Arc::default()).unwrap();
        let error = planned.start::<SinglePass>(&allocation).err().unwrap().to_string();
        assert!(error.starts_with("encoder.safetensors was written to"), "{error}");
    }

    #[test]
    fn what_parking_cannot_help_is_refused_with_each_stages_need() {
        for (is_host, share) in [(false, 0.39), (true, 0.79)] {
            let error = two_engines(is_host, share).err().unwrap().to_string();
            assert!(["first", "second", "--gpu-memory-utilization"].iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
