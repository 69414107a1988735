//! Low-bit weights in safetensors. `tests/test_packed.py` runs whole models of them.

use std::collections::BTreeMap;

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tokmill_program::Weight;
use tokmill_program::quant::Zero;

use super::{Checkpoint, assert_mentions, floats};
use crate::config::quantization;
use crate::files::Json;
use crate::tensors::{Tensors, select_channels};
use crate::testing::Stored;

/// Written by `tests/packed_files.py`: a matrix in each layout, its values, and in the metadata its config.
const LAYOUTS: &[u8] = include_bytes!("layouts.safetensors");
const SHAPE: [usize; 2] = [16, 192];
const NAME: &str = "layer.weight";

fn layouts() -> BTreeMap<String, Value> {
    let configs = SafeTensors::read_metadata(LAYOUTS).unwrap().1.metadata().clone().unwrap();
    configs.into_iter().map(|(layout, config)| (layout, serde_json::from_str(&config).unwrap())).collect()
}

/// A checkpoint of one layer, and the values of its weight.
fn sample(layout: &str) -> (Checkpoint, Vec<f32>) {
    let mut tensors = BTreeMap::new();
    for (name, tensor) in SafeTensors::deserialize(LAYOUTS).unwrap().tensors() {
        if let Some(part) = name.strip_prefix(&format!("{layout}.")) {
            tensors.insert(format!("layer.{part}"), (tensor.dtype(), tensor.shape().to_vec(), tensor.data().to_vec()));
        }
    }
    let values = tensors.remove("layer.values").unwrap().2.chunks(4).map(bytemuck::pod_read_unaligned).collect();
    (Checkpoint { config: json!({"quantization_config": layouts()[layout]}), tensors }, values)
}

fn slices(checkpoint: &Checkpoint, runs: &[usize]) -> anyhow::Result<Vec<Weight>> {
    let folder = checkpoint.write();
    let scheme = quantization::read(&Json::read(&folder.path().join("config.json"))?)?;
    let tensors = Tensors::open(folder.path(), scheme.as_ref())?;
    assert!(tensors.has(NAME));
    let slices = tensors.slices(NAME, &SHAPE, runs)?;
    tensors.check(|_| false).map(|()| slices)
}

fn read(checkpoint: &Checkpoint) -> Weight {
    slices(checkpoint, &SHAPE[..1]).unwrap().remove(0)
}

fn error(checkpoint: &Checkpoint) -> String {
    format!("{:#}", slices(checkpoint, &SHAPE[..1]).err().unwrap())
}

fn all_values(weight: &Weight) -> Vec<f32> {
    weight.values(0..weight.rows)
}

fn changed(layout: &str, part: &str, change: impl FnOnce(&mut Stored)) -> Checkpoint {
    let mut checkpoint = sample(layout).0;
    change(checkpoint.tensors.get_mut(&format!("layer.{part}")).unwrap());
    checkpoint
}

#[test]
fn every_layout_has_the_values_that_its_library_reads() {
    assert_eq!(layouts().len(), 14);
    for layout in layouts().keys() {
        let (checkpoint, expected) = sample(layout);
        // Where that library divides by the tensor's scale, we multiply by its reciprocal, which rounds once more.
        let tolerance = if layout == "nvfp4" { 2.0 * f32::EPSILON } else { 0.0 };
        let values = all_values(&read(&checkpoint));
        assert_eq!(values.len(), expected.len());
        assert!(values.iter().zip(expected).all(|(got, it)| (got - it).abs() <= tolerance * it.abs()), "{layout}");
    }
}

#[test]
fn rows_keep_their_values_and_their_scheme_when_they_are_cut_or_chosen() {
    for layout in layouts().keys() {
        let checkpoint = sample(layout).0;
        let whole = read(&checkpoint);
        let cut = slices(&checkpoint, &[3, 13]).unwrap();
        assert!(cut.iter().flat_map(all_values).eq(all_values(&whole)), "{layout}");
        let chosen = select_channels(&whole, "chosen", &[9, 2, 15]);
        assert_eq!(all_values(&chosen), [9, 2, 15].map(|row| whole.row(row)).concat(), "{layout}");
        assert!([&cut[1], &chosen].iter().all(|part| part.format.scheme() == whole.format.scheme()));
    }
}

#[test]
fn a_symmetric_gptq_layer_has_the_middle_code_as_its_zero_whatever_its_exporter_stored() {
    for stored in [0x77, 0x88, 0] {
        let weight = read(&changed("gptq", "qzeros", |zeros| zeros.2.fill(stored)));
        assert_eq!(weight.format.scheme().unwrap().zero, Zero::Symmetric);
        assert_eq!(all_values(&weight), sample("gptq").1);
    }
}

#[test]
fn each_tensor_that_is_missing_or_of_another_shape_or_type_is_named() {
    for layout in layouts().keys() {
        let is_needed = |name: &String| !["layer.bias", "layer.input_scale"].contains(&name.as_str());
        for (name, (dtype, shape, bytes)) in sample(layout).0.tensors.into_iter().filter(|(name, _)| is_needed(name)) {
            let doubled = (dtype, [&[2], &shape[..]].concat(), bytes.repeat(2));
            assert_mentions(&error(&sample(layout).0.with(&name, doubled)), &[&name, "has shape"]);
            if !["layer.weight", "layer.weight_packed"].contains(&name.as_str()) {
                let other = (Dtype::U16, shape.clone(), vec![1; 2 * shape.iter().product::<usize>()]);
                assert_mentions(&error(&sample(layout).0.with(&name, other)), &[&name, "U16"]);
            }
            let is_reordering = name.ends_with("g_idx") && read(&sample(layout).0).format.order().is_some();
            if name.contains("scale") || name.contains("zero") || is_reordering {
                assert_mentions(&error(&sample(layout).0.without(&name)), &[&name, "missing"]);
            }
        }
    }
}

#[test]
fn targets_tell_a_layer_that_has_lost_a_tensor_from_one_of_a_plainer_scheme() {
    for (layout, part, setting, plain) in [
        ("w4a16-zero-points", "layer.weight_zero_point", "symmetric", json!(true)),
        ("w4a16-actorder", "layer.weight_g_idx", "actorder", Value::Null),
    ] {
        let with_targets = |own: &str, plainer: &str| {
            let mut checkpoint = sample(layout).0;
            let groups = &mut checkpoint.config["quantization_config"]["config_groups"];
            groups["group_0"]["targets"] = json!([own]);
            groups["group_1"] = groups["group_0"].clone();
            groups["group_1"]["targets"] = json!([plainer]);
            groups["group_1"]["weights"][setting] = plain.clone();
            checkpoint
        };
        // The first of each pair comes first for the library.
        for (first, second) in [("Linear", "other"), ("re:la", "Linear"), ("layer", "re:.*"), ("re:l", "re:ayer")] {
            assert_eq!(all_values(&read(&with_targets(first, second))), sample(layout).1);
            assert_mentions(&error(&with_targets(first, second).without(part)), &[part, "missing"]);
            let format = read(&with_targets(second, first).without(part)).format;
            assert!(format.order().is_none() && format.scheme().unwrap().zero == Zero::Symmetric);
        }
        let unknown = with_targets("re:(?!other)", "Linear");
        assert_eq!(all_values(&read(&unknown)), sample(layout).1);
        assert_mentions(&error(&unknown.without(part)), &[part, "missing"]);
    }
}

#[test]
fn a_tensor_with_impossible_values_is_named() {
    for (layout, part) in [
        ("awq", "scales"),
        ("w4a16", "weight_scale"),
        ("nvfp4", "weight_scale"),
        ("mxfp4", "weight_scale"),
        ("modelopt", "weight_scale_2"),
    ] {
        let with_nan = changed(layout, part, |scales| scales.2.iter_mut().rev().take(2).for_each(|byte| *byte = 0xff));
        assert_mentions(&error(&with_nan), &[part, "NaN"]);
    }
    let by_zero = sample("nvfp4").0.with("layer.weight_global_scale", floats(&[1], [0.0]));
    assert_mentions(&error(&by_zero), &["weight_global_scale", "divide"]);
    assert_mentions(&error(&changed("gptq", "g_idx", |groups| groups.2[0] = 9)), &["g_idx", "128 inputs"]);
    assert_mentions(&error(&changed("w4a16", "weight_shape", |shape| shape.2[0] = 15)), &["weight_shape", "15"]);
}

#[test]
fn tensors_that_the_config_does_not_describe_are_refused() {
    let with = |layout: &str, scheme: &Value| Checkpoint {
        config: json!({"quantization_config": scheme}),
        ..sample(layout).0
    };
    assert_mentions(&error(&with("awq", &Value::Null)), &["layer.qweight", "no quantization_config"]);
    assert_mentions(&error(&with("awq", &layouts()["gptq"])), &["layer.qweight", "has shape"]);
    assert_mentions(&error(&with("w4a16", &layouts()["gptq"])), &["layer.weight_packed", "no part"]);
    assert_mentions(&error(&with("w4a16", &layouts()["w4a16-zero-points"])), &["layer.weight_scale", "[16, 6]"]);
    let mut symmetric = layouts()["w4a16-zero-points"].clone();
    symmetric["config_groups"]["group_0"]["weights"]["symmetric"] = json!(true);
    assert_mentions(&error(&with("w4a16-zero-points", &symmetric)), &["layer.weight_zero_point", "no part"]);
}

#[test]
fn a_scheme_that_cannot_be_read_is_refused_by_its_config_alone() {
    let asymmetric_fp8 = json!({"type": "float", "num_bits": 8, "symmetric": false});
    let cases: [(&str, &str, Value, &[&str]); 15] = [
        ("gptq", "/bits", json!(3), &["bits is 3"]),
        ("gptq", "/group_size", json!(16), &["group_size is 16"]),
        ("gptq", "/group_size", json!(0), &["group_size is 0"]),
        ("gptq", "/checkpoint_format", json!("marlin"), &["checkpoint_format", "marlin"]),
        ("gptq", "/rotation", json!("hadamard"), &["rotation", "hadamard"]),
        ("gptq", "/dynamic", json!({"+:.*mlp.*": {"bits": 2}}), &["dynamic.+:.*mlp.*.bits is 2"]),
        ("awq", "/version", json!("gemv"), &["version", "gemv"]),
        ("awq", "/bits", json!(8), &["bits is 8"]),
        ("w8a16", "/config_groups/group_0/format", json!("int-quantized"), &["format", "int-quantized"]),
        ("w4a16", "/config_groups/group_0/weights/strategy", json!("tensor"), &["strategy", "`tensor`"]),
        ("w8a16-zero-points", "/config_groups/group_0/weights", asymmetric_fp8, &["symmetric"]),
        ("nvfp4", "/config_groups/group_0/weights/group_size", json!(64), &["group_size is 64"]),
        ("nvfp4", "/config_groups/group_0/weights/symmetric", json!(false), &["symmetric"]),
        ("modelopt", "/quant_algo", json!("NVFP4_AWQ"), &["quant_algo", "NVFP4_AWQ"]),
        ("modelopt", "/quantized_layers", json!({"x": {"quant_algo": "MXFP8"}}), &["x.quant_algo", "MXFP8"]),
    ];
    for (layout, path, value, words) in cases {
        let mut scheme = layouts()[layout].clone();
        let (parent, key) = path.rsplit_once('/').unwrap();
        scheme.pointer_mut(parent).unwrap()[key] = value;
        let config = Json::new([("quantization_config".to_string(), scheme)].into_iter().collect());
        assert_mentions(&format!("{:#}", quantization::read(&config).err().unwrap()), words);
    }
}
