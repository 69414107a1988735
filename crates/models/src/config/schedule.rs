//! The levels of noise that a picture passes through: diffusers' `FlowMatchEulerDiscreteScheduler`.

use std::path::Path;

use anyhow::Result;

use crate::files::Json;

pub struct Schedule {
    shift: Shift,
}

enum Shift {
    Fixed(f64),
    /// Its logarithm is on the line through two points, each a number of patches and a value.
    BySize([[f64; 2]; 2]),
}

impl Schedule {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let json = Json::read(&folder.join("scheduler_config.json"))?;
        json.expect("_class_name", "FlowMatchEulerDiscreteScheduler")?;
        json.expect("num_train_timesteps", 1000)?;
        json.expect("time_shift_type", "exponential")?;
        json.expect("shift_terminal", ())?;
        for key in
            ["invert_sigmas", "stochastic_sampling", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"]
        {
            json.expect(key, false)?;
        }
        let number = |key, default| anyhow::Ok(json.optional_positive(key)?.unwrap_or(default));
        let line = [
            [number("base_image_seq_len", 256.0)?, number("base_shift", 0.5)?],
            [number("max_image_seq_len", 4096.0)?, number("max_shift", 1.15)?],
        ];
        Ok(Self {
            shift: if json.flag("use_dynamic_shifting")? {
                Shift::BySize(line)
            } else {
                Shift::Fixed(number("shift", 1.0)?)
            },
        })
    }

    /// The level before each step, from 1 down, and then 0.
    pub fn levels(&self, steps: usize, patches: usize) -> Vec<f32> {
        let shift = match self.shift {
            Shift::Fixed(shift) => shift,
            Shift::BySize([a, b]) => (a[1] + (patches as f64 - a[0]) * (b[1] - a[1]) / (b[0] - a[0])).exp(),
        };
        let level = |step: usize| 1.0 - step as f64 / steps as f64;
        (0..=steps).map(level).map(|level| (shift * level / (1.0 + (shift - 1.0) * level)) as f32).collect()
    }
}
