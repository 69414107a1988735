//! Rotary frequencies, and the ways in which a config stretches them over a longer context.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use tokmill_program::{Axis, Rope};

use crate::files::Json;

pub struct Ropes {
    /// Of the layers that attend to the whole context.
    pub full: Rope,
    /// Of those with a sliding window.
    pub sliding: Rope,
    /// The context that they cover.
    pub context: usize,
}

/// Older configs have `rope_scaling` beside `rope_theta`. Newer ones have `rope_parameters` around it, or inside that
/// an object for each kind of layer. `head_dim` is that of full layers.
pub fn read(config: &Json, head_dim: usize, sliding_head_dim: usize) -> Result<Ropes> {
    let scaling = config.object("rope_scaling")?.unwrap_or_default();
    let parameters = config.object("rope_parameters")?.unwrap_or_default();
    let theta = config.optional_positive("rope_theta")?.unwrap_or(10_000.0);
    let sliding_theta = config.optional_positive("rope_local_base_freq")?;
    let is_by_layer = parameters.keys().any(|key| key.ends_with("_attention"));
    let of_layers = |kind| parameters.object(kind).map(Option::unwrap_or_default);

    let of_full = if is_by_layer { &of_layers("full_attention")? } else { &parameters };
    let (full, context) = one(config, theta, [of_full, &scaling], head_dim)?;
    let sliding = if is_by_layer || sliding_theta.is_some() || sliding_head_dim != head_dim {
        // `rope_scaling` is then for the full layers alone.
        let own = [&of_layers("sliding_attention")?, &Json::default()];
        one(config, sliding_theta.unwrap_or(theta), own, sliding_head_dim)?.0
    } else {
        full.clone()
    };
    Ok(Ropes { full, sliding, context })
}

/// One rope, and the context that it covers. `scaling` overrides `parameters`.
fn one(config: &Json, mut theta: f64, [parameters, scaling]: [&Json; 2], head_dim: usize) -> Result<(Rope, usize)> {
    let mut share = config.optional_positive("partial_rotary_factor")?.unwrap_or(1.0);
    for json in [parameters, scaling] {
        theta = json.optional_positive("rope_theta")?.unwrap_or(theta);
        share = json.optional_positive("partial_rotary_factor")?.unwrap_or(share);
        json.expect("llama_4_scaling_beta", 0)?;
        if let Some(key) = json.keys().find(|key| key.ends_with("_attention")) {
            bail!("{} sets a rope for one kind of layer; put it in rope_parameters", json.name(key));
        }
    }
    let json = if scaling.keys().next().is_some() { scaling } else { parameters };
    let key = if json.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
    let kind = json.get::<String>(key)?.unwrap_or("default".into());
    let rotated = if kind == "proportional" { head_dim } else { (head_dim as f64 * share) as usize };
    ensure!(
        rotated.is_multiple_of(2) && (2..=head_dim).contains(&rotated),
        "{} is {share}, which is {rotated} of a head's {head_dim} channels, but must be an even number of them",
        config.name("partial_rotary_factor")
    );

    // In f32, as in training: at a late position, the last bit of a frequency moves the angle.
    let plain = (0..rotated / 2).map(|pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / rotated as f32));
    let mut rope = Rope {
        frequencies: plain.collect(),
        scale: 1.0,
        head_dim,
        axes: axes(config, [parameters, scaling], rotated / 2)?,
    };
    let mut context = config.size("max_position_embeddings")?;
    let original = "original_max_position_embeddings";
    let trained = config.optional_size(original)?.or(json.optional_size(original)?).unwrap_or(context) as f64;

    match kind.as_str() {
        "default" => {}
        "linear" => stretch(&mut rope, json.positive("factor")?, |_, _| 1.0),
        // It pairs channels across the whole head, and the slowest pairs stand still.
        "proportional" => {
            let turning = (share * head_dim as f64 / 2.0) as usize;
            rope.frequencies.iter_mut().skip(turning).for_each(|frequency| *frequency = 0.0);
            stretch(&mut rope, json.optional_positive("factor")?.unwrap_or(1.0), |_, _| 1.0);
        }
        "llama3" => llama3(&mut rope, json, trained)?,
        // Early configs of Phi-3 have the other two names for it.
        "longrope" | "su" => longrope(&mut rope, json, trained, context as f64)?,
        "yarn" if json.keys().any(|key| key == "long_factor") => longrope(&mut rope, json, trained, context as f64)?,
        "yarn" => {
            let factor = json.optional_positive("factor")?.unwrap_or(context as f64 / trained);
            yarn(&mut rope, json, theta, trained, factor)?;
            // People turn YaRN on by adding its object to a config, and leave `max_position_embeddings` as it was.
            context = context.max((trained * factor) as usize);
        }
        kind => bail!(
            "{} is `{kind}`, but the supported kinds are default, linear, llama3, longrope, proportional and yarn",
            json.name(key)
        ),
    }
    Ok((rope, context))
}

/// The axis of each pair, in a family whose defaults have `mrope_section`. Pairs take the three in turn, until rows
/// and columns have had the counts that it gives them.
fn axes(config: &Json, own: [&Json; 2], pairs: usize) -> Result<Vec<Axis>> {
    let Some(mut counts) = config.get::<[usize; 3]>("mrope_section")? else { return Ok(Vec::new()) };
    for json in own {
        counts = json.get("mrope_section")?.unwrap_or(counts);
        json.expect("mrope_interleaved", true)?;
    }
    let axis = |pair: usize| match pair % 3 {
        1 if pair / 3 < counts[1] => Axis::Row,
        2 if pair / 3 < counts[2] => Axis::Column,
        _ => Axis::Time,
    };
    Ok((0..pairs).map(axis).collect())
}

/// Slows each frequency by a factor of its own.
pub fn divide_frequencies(rope: &mut Rope, factors: &[f32]) -> Result<()> {
    let pairs = rope.frequencies.len();
    ensure!(
        factors.len() == pairs && factors.iter().all(|&factor| factor > 0.0),
        "it must hold {pairs} positive numbers, one for each pair of rotated channels"
    );
    rope.frequencies.iter_mut().zip(factors).for_each(|(frequency, factor)| *frequency /= factor);
    Ok(())
}

/// transformers changes from the short factors to the long ones when a sequence passes the trained context, so that a
/// token's logits would depend on what follows it. Here the config's context chooses, once.
fn longrope(rope: &mut Rope, json: &Json, trained: f64, context: f64) -> Result<()> {
    json.expect("short_mscale", ())?;
    json.expect("long_mscale", ())?;
    let key = if context > trained { "long_factor" } else { "short_factor" };
    divide_frequencies(rope, &json.require::<Vec<f32>>(key)?).with_context(|| json.name(key))?;
    let factor = json.optional_positive("factor")?.unwrap_or(context / trained);
    let implied = if factor > 1.0 { (1.0 + factor.ln() / trained.ln()).sqrt() } else { 1.0 };
    rope.scale = json.optional_positive("attention_factor")?.unwrap_or(implied) as f32;
    Ok(())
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

/// What latent attention multiplies its scores by. It covers the channels that are not rotated too.
pub fn yarn_score_factor(config: &Json) -> Result<f64> {
    let json = config.object("rope_scaling")?.or(config.object("rope_parameters")?).unwrap_or_default();
    let kind = json.get::<String>("rope_type")?.or(json.get("type")?);
    match json.get::<f64>("mscale_all_dim")? {
        Some(weight) if weight != 0.0 && kind.is_some_and(|kind| kind != "default") => {
            Ok((1.0 + 0.1 * weight * json.positive("factor")?.max(1.0).ln()).powi(2))
        }
        _ => Ok(1.0),
    }
}

/// A vision tower's. The first half of a head's pairs and the second have the same frequencies, for one axis each.
pub fn axial_rope(config: &Json, head_dim: usize, default_theta: f64) -> Result<Rope> {
    let parameters = config.object("rope_parameters")?.unwrap_or_default();
    // transformers reads `default` as `axial` here.
    parameters.expect("rope_type", "default").or_else(|_| parameters.expect("rope_type", "axial"))?;
    let theta = parameters.optional_positive("rope_theta")?.or(config.optional_positive("rope_theta")?);
    let theta = theta.unwrap_or(default_theta) as f32;
    let pairs = head_dim / 4;
    let of_one_axis = (0..pairs).map(|pair| 1.0 / theta.powf(pair as f32 / pairs as f32));
    Ok(Rope::new(of_one_axis.clone().chain(of_one_axis).collect(), 1.0))
}
