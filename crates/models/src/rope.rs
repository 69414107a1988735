//! Rotary frequencies, and the ways in which a config stretches them over a longer context.

use std::f64::consts::TAU;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use tokmill_program::{Rope, Weight};

use crate::json::Json;

/// The rope of a config, and the context that it covers.
pub fn read(config: &Json, head_dim: usize) -> Result<(Rope, usize)> {
    // Older configs have `rope_scaling` beside `rope_theta`; newer ones have `rope_parameters` around it.
    let scaling = config.object("rope_scaling")?.unwrap_or_default();
    let parameters = config.object("rope_parameters")?.unwrap_or_default();
    let mut theta = 10_000.0;
    for json in [config, &parameters, &scaling] {
        theta = json.optional_positive("rope_theta")?.unwrap_or(theta);
        let key = "partial_rotary_factor";
        let share = json.get(key)?.unwrap_or(1.0);
        ensure!(share == 1.0, "{} is {share}, but only whole heads can be rotated", json.name(key));
        json.expect("llama_4_scaling_beta", 0)?;
    }
    let json = if scaling.keys().next().is_some() { &scaling } else { &parameters };
    if let Some(key) = json.keys().find(|key| key.ends_with("_attention")) {
        bail!("{} sets a rope for one kind of layer, which is not supported", json.name(key));
    }

    // In f32, as in training: at a late position, the last bit of a frequency moves the angle.
    let plain = (0..head_dim / 2).map(|pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / head_dim as f32));
    let mut rope = Rope::new(plain.collect(), 1.0);
    let mut context = config.size("max_position_embeddings")?;
    let original = "original_max_position_embeddings";
    let trained = config.optional_size(original)?.or(json.optional_size(original)?).unwrap_or(context) as f64;

    let key = if json.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
    match json.get::<String>(key)?.as_deref().unwrap_or("default") {
        "default" => {}
        "linear" => stretch(&mut rope, json.positive("factor")?, |_, _| 1.0),
        "llama3" => llama3(&mut rope, json, trained)?,
        "yarn" => {
            let factor = json.optional_positive("factor")?.unwrap_or(context as f64 / trained);
            yarn(&mut rope, json, theta, trained, factor)?;
            // People turn YaRN on by adding its object to a config, and leave `max_position_embeddings` as it was.
            context = context.max((trained * factor) as usize);
        }
        kind => bail!("{} is `{kind}`, but the supported kinds are default, linear, llama3 and yarn", json.name(key)),
    }
    Ok((rope, context))
}

/// Slows each frequency by `factor`, to the extent (clamped to 0..1) that `share` gives for its pair and value.
fn stretch(rope: &mut Rope, factor: f64, share: impl Fn(f64, f64) -> f64) {
    for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
        let plain = f64::from(*frequency);
        let share = share(pair as f64, plain).clamp(0.0, 1.0);
        *frequency = (plain / factor * share + plain * (1.0 - share)) as f32;
    }
}

/// Slows the pairs that turn few times within the trained context, and keeps those that turn often.
fn llama3(rope: &mut Rope, json: &Json, trained: f64) -> Result<()> {
    let (few, often) = (json.positive("low_freq_factor")?, json.positive("high_freq_factor")?);
    let share = |_, frequency| (often - trained * frequency / TAU) / (often - few).max(f64::MIN_POSITIVE);
    stretch(rope, json.positive("factor")?, share);
    Ok(())
}

/// As [`llama3`], but the blend is linear in the pair's index, and attention is sharpened to make up for the length.
fn yarn(rope: &mut Rope, json: &Json, theta: f64, trained: f64, factor: f64) -> Result<()> {
    let nonzero = |key| json.get::<f64>(key).map(|number| number.filter(|&number| number != 0.0));
    let pairs = rope.frequencies.len() as f64;
    let pair_that_turns = |times: f64| pairs * (trained / (times * TAU)).ln() / theta.ln();
    let mut first = pair_that_turns(nonzero("beta_fast")?.unwrap_or(32.0));
    let mut last = pair_that_turns(nonzero("beta_slow")?.unwrap_or(1.0));
    if json.get("truncate")?.unwrap_or(true) {
        (first, last) = (first.floor(), last.ceil());
    }
    (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
    let width = if first == last { 0.001 } else { last - first };
    stretch(rope, factor, |pair, _| (pair - first) / width);

    let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let implied = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?).map_or(gain(1.0), |(a, b)| gain(a) / gain(b));
    rope.scale = json.optional_positive("attention_factor")?.unwrap_or(implied) as f32;
    Ok(())
}

/// A copy of a projection or a vector whose heads have the channels that turn together side by side, with those half a
/// head apart.
pub fn paired_by_halves(weight: &Weight, head: usize) -> Weight {
    let stored = |channel: usize| channel / head * head + channel % (head / 2) * 2 + channel % head / (head / 2);
    if weight.rows == 1 {
        let values = weight.row(0);
        return Weight::from_values(
            &weight.name,
            [1, weight.cols],
            (0..weight.cols).map(|channel| values[stored(channel)]),
        );
    }
    let rows: Vec<_> = (0..weight.rows).map(|channel| weight.row_bytes(stored(channel))).collect();
    let copy = Weight::new(&weight.name, [weight.rows, weight.cols], weight.format.clone(), Arc::new(rows.concat()), 0);
    weight.evict();
    copy
}
