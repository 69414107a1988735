//! The platforms in this process, and the choice between them.

use std::sync::Mutex;

use anyhow::{Result, anyhow, bail, ensure};
use tokmill_runtime::{Feature, Platform, Unavailable};

pub static PLATFORMS: &Registry = {
    static ALL: Registry = Registry::new(&[&tokmill_cuda::Cuda, &tokmill_wgpu::Wgpu, &tokmill_cpu::Cpu]);
    &ALL
};

pub struct Registry {
    /// Best first.
    built_in: &'static [&'static dyn Platform],
    registered: Mutex<Vec<&'static dyn Platform>>,
}

impl Registry {
    const fn new(built_in: &'static [&'static dyn Platform]) -> Self {
        Self { built_in, registered: Mutex::new(Vec::new()) }
    }

    pub fn register(&self, platform: &'static dyn Platform) {
        self.registered.lock().expect("no push panics").push(platform);
    }

    /// The registered ones come first.
    pub fn all(&self) -> Vec<&'static dyn Platform> {
        [&self.registered.lock().expect("no push panics"), self.built_in].concat()
    }
}

/// The named platform, or else the best one that works and has what the model `needs`. Hardware that is passed over is
/// reported to `warn`.
pub fn choose(
    registry: &Registry,
    name: Option<&str>,
    needs: Option<Feature>,
    mut warn: impl FnMut(String),
) -> Result<&'static dyn Platform> {
    let explain = |platform: &dyn Platform, why: &Unavailable| {
        format!("the {} platform is unavailable: {} ({})", platform.name(), why.reason, why.remedy)
    };
    let platforms = registry.all();
    let names: Vec<_> = platforms.iter().map(|platform| platform.name()).collect();
    for (index, name) in names.iter().enumerate() {
        ensure!(!names[..index].contains(name), "two platforms are named {name:?}; rename one, or register it once");
    }
    if let Some(name) = name {
        let Some(&platform) = platforms.iter().find(|platform| platform.name() == name) else {
            bail!("there is no platform {name:?}; choose one of {}", names.join(", "));
        };
        return platform.probe().map(|_| platform).map_err(|why| anyhow!(explain(platform, &why)));
    }

    // The registered platforms are equals. A built-in one is probed only if all before it have failed.
    let (registered, built_in) = platforms.split_at(platforms.len() - registry.built_in.len());
    let mut passed_over = Vec::new();
    for equals in [registered].into_iter().chain(built_in.chunks(1)) {
        let mut found = Vec::new();
        for &platform in equals {
            match (platform.probe(), needs.filter(|feature| feature.require(platform).is_err())) {
                (Ok(_), _) if platform.is_emulated() => {}
                (Ok(_), None) => found.push(platform),
                (Ok(_), Some(lacks)) => {
                    passed_over.push((format!("the {} platform lacks {lacks}", platform.name()), true))
                }
                (Err(_), Some(_)) => {}
                (Err(why), None) => passed_over.push((explain(platform, &why), why.hardware_present)),
            }
        }
        let names: Vec<_> = found.iter().map(|platform| platform.name()).collect();
        ensure!(found.len() < 2, "the platforms {} each found a device; choose with --platform", names.join(" and "));
        if let Some(platform) = found.pop() {
            for (explanation, _) in passed_over.iter().filter(|(_, hardware_present)| *hardware_present) {
                warn(format!("falling back to the {} platform, because {explanation}", platform.name()));
            }
            return Ok(platform);
        }
    }
    let explanations: Vec<_> = passed_over.into_iter().map(|(explanation, _)| explanation).collect();
    bail!("{}", explanations.join("; "))
}

#[cfg(test)]
mod tests {
    use tokmill_program::Program;
    use tokmill_runtime::{Device, Interpreter, Options, Runner};

    use self::Finds::*;
    use super::*;

    #[derive(Clone, Copy, PartialEq)]
    enum Finds {
        Hardware,
        Software,
        HardwareWithoutLibrary,
        Nothing,
        /// It must not be probed.
        Trouble,
    }

    struct Fake(&'static str, Finds);

    impl Platform for Fake {
        fn name(&self) -> &'static str {
            self.0
        }

        fn features(&self) -> Vec<Feature> {
            if self.0 == "cpu" { Feature::all() } else { Vec::new() }
        }

        fn probe(&self) -> Result<Device, Unavailable> {
            match self.1 {
                Hardware | Software => Interpreter.probe(),
                HardwareWithoutLibrary | Nothing => {
                    Err(Unavailable::new("no library", "install it", self.1 != Nothing))
                }
                Trouble => panic!("{} was probed", self.0),
            }
        }

        fn is_emulated(&self) -> bool {
            self.1 == Software
        }

        fn compile(&self, _: &Program, _: &Options) -> Result<Box<dyn Runner>> {
            bail!("it is a fake")
        }
    }

    /// The choice and the warnings.
    type Outcome = (Result<&'static str, String>, Vec<String>);

    fn outcome(built_in: [Finds; 2], others: &[(&'static str, Finds)], name: Option<&str>) -> Outcome {
        outcome_for(None, built_in, others, name)
    }

    /// "gpu" and "cpu" are built in, and the others registered. Only "cpu" has any feature.
    fn outcome_for(
        needs: Option<Feature>,
        [gpu, cpu]: [Finds; 2],
        others: &[(&'static str, Finds)],
        name: Option<&str>,
    ) -> Outcome {
        let fake = |(name, finds)| &*Box::leak(Box::new(Fake(name, finds))) as &dyn Platform;
        let (registry, mut warnings) = (Registry::new(vec![fake(("gpu", gpu)), fake(("cpu", cpu))].leak()), Vec::new());
        others.iter().for_each(|&other| registry.register(fake(other)));
        let chosen = choose(&registry, name, needs, |warning| warnings.push(warning));
        (chosen.map(|platform| platform.name()).map_err(|error| error.to_string()), warnings)
    }

    #[test]
    fn passing_over_a_gpu_that_is_there_warns_with_the_remedy() {
        let (chosen, warnings) = outcome([HardwareWithoutLibrary, Hardware], &[], None);
        assert_eq!(chosen, Ok("cpu"));
        assert!(warnings[0].contains("no library") && warnings[0].contains("install it"), "{warnings:?}");
    }

    #[test]
    fn a_machine_without_a_gpu_or_a_named_platform_gets_no_warning() {
        assert_eq!(outcome([Nothing, Hardware], &[], None), (Ok("cpu"), vec![]));
        assert_eq!(outcome([HardwareWithoutLibrary, Hardware], &[], Some("cpu")), (Ok("cpu"), vec![]));
    }

    #[test]
    fn a_named_platform_never_falls_back() {
        assert!(outcome([Nothing, Hardware], &[], Some("gpu")).0.unwrap_err().contains("install it"));
        assert!(outcome([Nothing, Hardware], &[], Some("tpu")).0.unwrap_err().contains("gpu, cpu"));
    }

    #[test]
    fn nothing_after_the_chosen_platform_is_probed() {
        assert_eq!(outcome([Hardware, Trouble], &[], None).0, Ok("gpu"));
    }

    #[test]
    fn software_in_place_of_a_gpu_is_used_only_if_it_is_named() {
        assert_eq!(outcome([Software, Hardware], &[("npu", Software)], None), (Ok("cpu"), vec![]));
        assert_eq!(outcome([Software, Hardware], &[], Some("gpu")).0, Ok("gpu"));
    }

    #[test]
    fn a_registered_platform_wins_if_it_finds_its_device() {
        assert_eq!(outcome([Trouble; 2], &[("tpu", Nothing), ("npu", Hardware)], None), (Ok("npu"), vec![]));
        let (chosen, warnings) = outcome([Hardware; 2], &[("npu", HardwareWithoutLibrary)], None);
        assert!(chosen == Ok("gpu") && warnings[0].contains("the npu platform is unavailable"), "{warnings:?}");
    }

    #[test]
    fn two_registered_platforms_that_find_devices_are_an_error_unless_one_is_named() {
        let both = [("tpu", Hardware), ("npu", Hardware)];
        assert!(outcome([Hardware; 2], &both, None).0.unwrap_err().contains("tpu and npu"));
        assert_eq!(["npu", "cpu"].map(|name| outcome([Hardware; 2], &both, Some(name)).0), [Ok("npu"), Ok("cpu")]);
    }

    #[test]
    fn a_platform_that_cannot_run_the_model_is_passed_over_unless_it_is_named() {
        let needs = Some(Feature::Encoders);
        let (chosen, warnings) = outcome_for(needs, [Hardware; 2], &[("npu", HardwareWithoutLibrary)], None);
        assert_eq!((chosen, warnings.len()), (Ok("cpu"), 1));
        assert!(warnings[0].contains("the gpu platform lacks encoders"), "{warnings:?}");
        assert_eq!(outcome_for(needs, [Hardware; 2], &[], Some("gpu")).0, Ok("gpu"));
    }

    #[test]
    fn a_name_that_is_taken_is_an_error() {
        assert!(outcome([Hardware; 2], &[("cpu", Nothing)], None).0.unwrap_err().contains("named \"cpu\""));
    }
}
