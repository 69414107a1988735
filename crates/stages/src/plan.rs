//! Starts stages in two goes: each says what it needs, and once the devices are divided, each takes its share.

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use tokmill_engine::{Config, Engine, Prepared};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Feature, Fusion, Platform};

use crate::memory::{Need, divide};
use crate::stage::{Life, Stage, Work};
use crate::turns::{self, Seat};

/// Left free on a device for what its driver takes later.
const RESERVE: u64 = 1 << 30;

#[derive(Default)]
pub struct Planner<'a> {
    stages: Vec<(&'static str, &'a dyn Platform, Need)>,
}

pub struct Site {
    /// For each planned stage.
    shares: Vec<(u64, Seat)>,
    life: Arc<Life>,
}

pub struct PlannedEncoder<'a> {
    index: usize,
    name: &'static str,
    platform: &'a dyn Platform,
    program: Program,
    largest: Extent,
}

pub struct PlannedEngine<'a> {
    index: usize,
    platform: &'a dyn Platform,
    pub prepared: Prepared,
}

fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

impl<'a> Planner<'a> {
    pub fn encoder(
        &mut self,
        name: &'static str,
        platform: &'a dyn Platform,
        program: Program,
        largest: Extent,
    ) -> Result<PlannedEncoder<'a>> {
        Feature::Encoders.require(platform)?;
        let bytes = platform.encoder_bytes(&program, &largest).with_context(|| format!("cannot run the {name}"))?;
        self.stages.push((name, platform, Need { bytes, grows: false }));
        Ok(PlannedEncoder { index: self.stages.len() - 1, name, platform, program, largest })
    }

    pub fn engine(
        &mut self,
        name: &'static str,
        platform: &'a dyn Platform,
        path: &Path,
        config: &Config,
    ) -> Result<PlannedEngine<'a>> {
        let cannot_run = || format!("cannot run the {name}");
        let prepared = Prepared::new(path, platform, config).with_context(cannot_run)?;
        let bytes = prepared.least_bytes(platform).with_context(cannot_run)?;
        self.stages.push((name, platform, Need { bytes, grows: config.pages.is_none() }));
        Ok(PlannedEngine { index: self.stages.len() - 1, platform, prepared })
    }

    pub fn divide(self, share: f64, life: Arc<Life>) -> Result<Site> {
        ensure!(share > 0.0 && share <= 1.0, "--gpu-memory-utilization is {share}; it must be above 0 and at most 1");
        let mut order: Vec<_> = self.stages.into_iter().enumerate().collect();
        order.sort_by_key(|(_, (_, platform, _))| platform.name());
        let mut shares = Vec::new();
        for together in order.chunk_by(|a, b| a.1.1.name() == b.1.1.name()) {
            let (platform, needs): (_, Vec<_>) =
                (together[0].1.1, together.iter().map(|(_, (.., need))| *need).collect());
            let device = platform
                .probe()
                .map_err(|why| anyhow!("cannot use {}: {}; {}", platform.name(), why.reason, why.remedy))?;
            let free = if platform.uses_host_memory() { u64::MAX } else { device.free_memory.saturating_sub(RESERVE) };
            let budget = free.min((device.total_memory as f64 * share) as u64);
            let list = |bytes: &[u64]| {
                together
                    .iter()
                    .zip(bytes)
                    .map(|((_, (name, ..)), bytes)| format!("{name} {}", gib(*bytes)))
                    .collect::<Vec<_>>()
                    .join(", ")
            };
            let least: Vec<_> = needs.iter().map(|need| need.bytes).collect();
            let must_fit =
                if platform.uses_host_memory() { least.iter().sum() } else { least.iter().copied().fold(0, u64::max) };
            ensure!(
                must_fit <= budget,
                "the stages need {}, and {} of the {} device's {} may be used; raise --gpu-memory-utilization, lower \
                 --max-model-len or --max-generated-image-size, or choose smaller models",
                list(&least),
                gib(budget),
                platform.name(),
                gib(device.total_memory)
            );
            let bytes = divide(&needs, budget);
            let takes_turns = bytes.iter().sum::<u64>() > budget;
            let ending = if takes_turns {
                format!("; that is more than {}, so idle ones are parked", gib(budget))
            } else {
                String::new()
            };
            tracing::info!("{} memory allowed: {}{ending}", platform.name(), list(&bytes));
            let seats = if takes_turns { turns::start(&bytes, budget)? } else { vec![Seat::default(); bytes.len()] };
            shares.extend(together.iter().map(|(index, _)| *index).zip(bytes.into_iter().zip(seats)));
        }
        shares.sort_by_key(|(index, _)| *index);
        Ok(Site { shares: shares.into_iter().map(|(_, share)| share).collect(), life })
    }
}

impl PlannedEncoder<'_> {
    pub fn start<W: Work>(self, site: &Site) -> Result<Stage<W>> {
        let Self { name, program, largest, .. } = self;
        let encoder = self
            .platform
            .compile_encoder(&program, &largest, Fusion::On)
            .with_context(|| format!("cannot load the {name}"))?;
        let (encoder, seat) = (Arc::new(Mutex::new(encoder)), site.shares[self.index].1.clone());
        seat.occupy(Box::new(encoder.clone()))?;
        Stage::start(name, encoder, largest, seat, &site.life)
    }
}

impl PlannedEngine<'_> {
    pub fn start(mut self, site: &Site) -> Result<(Engine, Seat)> {
        let (bytes, seat) = site.shares[self.index].clone();
        self.prepared.allow(bytes);
        let engine = Engine::compile(self.prepared, self.platform)?;
        seat.occupy(Box::new(engine.clone())).map(|()| (engine, seat))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use tokmill_engine::Request;
    use tokmill_models::testing::Tiny;
    use tokmill_runtime::{Device, Interpreter, Options, Runner, Unavailable};

    use super::*;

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

    fn two_engines(is_host: bool, share: f64) -> Result<Vec<(Engine, Seat)>> {
        let (folder, platform, mut planner) = (tempfile::tempdir()?, Small { is_host }, Planner::default());
        Tiny::default().write(folder.path())?;
        let planned =
            ["first", "second"].map(|name| planner.engine(name, &platform, folder.path(), &Config::default()));
        let site = planner.divide(share, Arc::default())?;
        planned.into_iter().map(|engine| engine?.start(&site)).collect()
    }

    /// Each engine's replies, when both are asked at once.
    fn replies(engines: &[(Engine, Seat)]) -> Vec<Vec<Option<u32>>> {
        let ask = |(engine, seat): &(Engine, Seat), seed| {
            let turn = pollster::block_on(seat.turn()).unwrap();
            let request = Request { prompt: vec![1; 20], max_tokens: Some(5), seed: Some(seed), ..Request::default() };
            let mut reply = engine.submit(Request { hold: Some(Arc::new(turn)), ..request }).unwrap();
            std::iter::from_fn(|| reply.blocking_next()).map(|delta| delta.unwrap().token).collect::<Vec<_>>()
        };
        thread::scope(|scope| {
            let each = |engine| scope.spawn(move || (0..4).flat_map(|seed| ask(engine, seed)).collect());
            engines.iter().map(each).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    #[test]
    fn engines_that_do_not_fit_together_take_turns_and_reply_the_same() {
        let [together, in_turns] = [0.8, 0.79].map(|share| two_engines(false, share).unwrap());
        assert_eq!(replies(&in_turns), replies(&together));
        let asleep = |engines: &[(Engine, Seat)]| engines.iter().filter(|it| it.0.status().is_asleep()).count();
        assert_eq!([asleep(&together), asleep(&in_turns)], [0, 1]);
    }

    #[test]
    fn what_parking_cannot_help_is_refused_with_each_stages_need() {
        for (is_host, share) in [(false, 0.39), (true, 0.79)] {
            let error = two_engines(is_host, share).err().unwrap().to_string();
            assert!(["first", "second", "--gpu-memory-utilization"].iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
