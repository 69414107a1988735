//! Runs a voice's ONNX graph, with noise that follows a seed.
//!
//! rten's random ops cannot be seeded for one run. So the graph runs as far as it can without them, which gives the
//! shape of the next one's noise, and that noise is then fed in as if the op had made it.

use std::f32::consts::TAU;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rten::{Model, NodeId, Value, ValueOrView};
use rten_onnx::onnx::ModelProto;
use rten_tensor::Layout;

pub struct Graph {
    model: Model,
    /// The input and output of each random op, in the graph's order.
    random_ops: Vec<[NodeId; 2]>,
    audio: NodeId,
}

impl Graph {
    pub fn load(path: &Path) -> Result<Self> {
        // The names of inner values differ from one exporter to the next, and rten does not list its ops.
        let nodes = ModelProto::parse_file(File::open(path)?)?.graph.context("it has no graph")?.node;
        let model = Model::load_file(path)?;
        let mut random_ops = Vec::new();
        for node in nodes {
            let Some(op) = node.op_type.filter(|op| op.starts_with("Random")) else { continue };
            ensure!(
                op == "RandomNormalLike" && node.attribute.iter().all(|a| a.f.is_none()),
                "its {op} cannot be seeded"
            );
            let find = |names: &[String]| {
                names
                    .first()
                    .and_then(|name| model.find_node(name))
                    .with_context(|| format!("its {op} cannot be found"))
            };
            random_ops.push([find(&node.input)?, find(&node.output)?]);
        }
        for input in ["input", "input_lengths", "scales"] {
            model
                .find_node(input)
                .with_context(|| format!("it has no input named {input}, so it is no Piper voice"))?;
        }
        Ok(Self { audio: *model.output_ids().first().context("it has no output")?, model, random_ops })
    }

    /// `scales` are those of the sound's noise, the phonemes' lengths, and the noise in those lengths.
    pub fn run(&self, ids: Vec<i32>, scales: [f32; 3], speaker: usize, noise: &mut Noise) -> Result<Vec<f32>> {
        let mut known = vec![
            (self.model.node_id("input_lengths")?, Value::from_shape([1], vec![ids.len() as i32])?),
            (self.model.node_id("input")?, Value::from_shape([1, ids.len()], ids)?),
            (self.model.node_id("scales")?, Value::from_shape([3], scales.to_vec())?),
        ];
        if let Some(input) = self.model.find_node("sid") {
            known.push((input, Value::from_shape([1], vec![speaker as i32])?));
        }
        for &[input, output] in &self.random_ops {
            known = self.model.partial_run(inputs(known), &[self.audio], None)?;
            let template =
                known.iter().find(|(id, _)| *id == input).and_then(|(_, value)| value.as_tensor_view::<f32>());
            let shape = template.context("the voice's graph does not give the shape of its noise")?.shape().to_vec();
            known.push((output, Value::from_shape(&shape[..], noise.draw(shape.iter().product()))?));
        }
        let [audio] = self.model.run_n(inputs(known), [self.audio], None)?;
        Ok(audio.into_tensor().context("the voice's output is not sound")?.into_data())
    }
}

fn inputs(values: Vec<(NodeId, Value)>) -> Vec<(NodeId, ValueOrView<'static>)> {
    values.into_iter().map(|(id, value)| (id, value.into())).collect()
}

/// An endless run of standard normal numbers.
pub struct Noise(blake3::OutputReader);

impl Noise {
    pub fn new(seed: u64) -> Self {
        Self(blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof())
    }

    /// By the Box-Muller transform.
    fn draw(&mut self, count: usize) -> Vec<f32> {
        let mut bytes = vec![[[0; 4]; 2]; count];
        self.0.fill(bytes.as_flattened_mut().as_flattened_mut());
        let uniform = |bytes| (u32::from_le_bytes(bytes) as f32 + 1.0) / u32::MAX as f32;
        bytes.iter().map(|&[a, b]| (-2.0 * uniform(a).ln()).sqrt() * (TAU * uniform(b)).cos()).collect()
    }
}

#[cfg(test)]
mod tests {
    use rten_onnx::onnx::{GraphProto, NodeProto, ValueInfoProto};

    use super::*;

    /// Like a voice, it draws twice, and the second draw waits for the first.
    fn graph(random: &str) -> Result<Graph> {
        let node = |op: &str, inputs: &[&str], output: &str| NodeProto {
            op_type: Some(op.into()),
            input: inputs.iter().map(|&name| name.into()).collect(),
            output: vec![output.into()],
            ..Default::default()
        };
        let value = |name: &str| ValueInfoProto { name: Some(name.into()), ..Default::default() };
        let graph = GraphProto {
            node: vec![
                node(random, &["scales"], "first"),
                node("Mul", &["first", "scales"], "scaled"),
                node(random, &["scaled"], "second"),
                node("Add", &["scaled", "second"], "output"),
            ],
            input: ["input", "input_lengths", "scales"].map(value).into(),
            output: vec![value("output")],
            ..Default::default()
        };
        let file = tempfile::NamedTempFile::with_suffix(".onnx")?;
        ModelProto { ir_version: Some(8), graph: Some(graph), ..Default::default() }.write_file(file.reopen()?)?;
        Graph::load(file.path())
    }

    #[test]
    fn every_random_op_follows_the_seed() {
        let graph = graph("RandomNormalLike").unwrap();
        let run = |seed| graph.run(vec![1, 2], [2.0; 3], 0, &mut Noise::new(seed)).unwrap();
        let noise = Noise::new(7).draw(6);
        assert_eq!(run(7), [0, 1, 2].map(|at| 2.0 * noise[at] + noise[3 + at]));
        assert_ne!(run(7), run(8));
    }

    #[test]
    fn other_random_ops_are_refused() {
        assert_eq!(graph("RandomUniformLike").err().unwrap().to_string(), "its RandomUniformLike cannot be seeded");
    }

    #[test]
    fn noise_has_the_moments_of_a_standard_normal() {
        let noise = Noise::new(0).draw(100_000);
        for (power, expected, margin) in [(1, 0.0, 0.02), (2, 1.0, 0.02), (4, 3.0, 0.15)] {
            let moment = noise.iter().map(|x| x.powi(power)).sum::<f32>() / noise.len() as f32;
            assert!((moment - expected).abs() < margin, "{power}: {moment}");
        }
    }
}
