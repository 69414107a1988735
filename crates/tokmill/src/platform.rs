//! The platforms in this build, and the choice between them.

use anyhow::{Result, anyhow, bail};
use tokmill_program::{Platform, Unavailable};

/// Best first.
pub const PLATFORMS: &[&dyn Platform] = &[&tokmill_cuda::Cuda, &tokmill_wgpu::Wgpu, &tokmill_cpu::Cpu];

/// The named platform, or else the best one that works. Hardware that is passed over is reported to `warn`.
pub fn choose<'a>(
    platforms: &[&'a dyn Platform],
    name: Option<&str>,
    mut warn: impl FnMut(String),
) -> Result<&'a dyn Platform> {
    let explain = |platform: &dyn Platform, why: &Unavailable| {
        format!("the {} platform is unavailable: {} ({})", platform.name(), why.reason, why.remedy)
    };
    if let Some(name) = name {
        let names: Vec<_> = platforms.iter().map(|platform| platform.name()).collect();
        let Some(&platform) = platforms.iter().find(|platform| platform.name() == name) else {
            bail!("there is no platform {name:?}; choose one of {}", names.join(", "));
        };
        return platform.probe().map(|_| platform).map_err(|why| anyhow!(explain(platform, &why)));
    }
    let mut passed_over = Vec::new();
    for &platform in platforms {
        let Err(why) = platform.probe() else {
            for (explanation, _) in passed_over.iter().filter(|(_, hardware_present)| *hardware_present) {
                warn(format!("falling back to the {} platform, because {explanation}", platform.name()));
            }
            return Ok(platform);
        };
        passed_over.push((explain(platform, &why), why.hardware_present));
    }
    let explanations: Vec<_> = passed_over.into_iter().map(|(explanation, _)| explanation).collect();
    bail!("{}", explanations.join("; "))
}

#[cfg(test)]
mod tests {
    use tokmill_program::{Device, Interpreter, Options, Program, Runner};

    use super::*;

    struct Gpu {
        hardware_present: bool,
    }

    impl Platform for Gpu {
        fn name(&self) -> &'static str {
            "gpu"
        }

        fn probe(&self) -> Result<Device, Unavailable> {
            let hardware_present = self.hardware_present;
            Err(Unavailable { reason: "no library".into(), remedy: "install it".into(), hardware_present })
        }

        fn compile(&self, _: &Program, _: &Options) -> Result<Box<dyn Runner>> {
            bail!("unavailable")
        }
    }

    fn outcome(hardware_present: bool, name: Option<&str>) -> (Result<&'static str, String>, Vec<String>) {
        let (gpu, mut warnings) = (Gpu { hardware_present }, Vec::new());
        let chosen = choose(&[&gpu, &Interpreter], name, |warning| warnings.push(warning));
        (chosen.map(|platform| platform.name()).map_err(|error| error.to_string()), warnings)
    }

    #[test]
    fn passing_over_a_gpu_that_is_there_warns_with_the_remedy() {
        let (chosen, warnings) = outcome(true, None);
        assert_eq!(chosen, Ok("interpreter"));
        assert!(warnings[0].contains("no library") && warnings[0].contains("install it"), "{warnings:?}");
    }

    #[test]
    fn a_machine_without_a_gpu_or_a_named_platform_gets_no_warning() {
        assert_eq!(outcome(false, None), (Ok("interpreter"), vec![]));
        assert_eq!(outcome(true, Some("interpreter")), (Ok("interpreter"), vec![]));
    }

    #[test]
    fn a_named_platform_never_falls_back() {
        assert!(outcome(false, Some("gpu")).0.unwrap_err().contains("install it"));
        assert!(outcome(false, Some("tpu")).0.unwrap_err().contains("gpu, interpreter"));
    }
}
