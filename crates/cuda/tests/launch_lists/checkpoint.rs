//! A checkpoint whose weights are one hole in a file, from which a family builds its own program.

use std::fs::{self, File};
use std::io::Write;

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokmill_models::ConfigOverrides;
use tokmill_models::parts::{Conversion, Pooling};
use tokmill_program::Program;

#[derive(Default)]
pub struct Checkpoint {
    header: Map<String, Value>,
    end: usize,
}

impl Checkpoint {
    /// In bf16.
    pub fn add(&mut self, name: &str, shape: &[usize]) {
        self.add_as(name, ("BF16", 2), shape);
    }

    pub fn add_as(&mut self, name: &str, (dtype, bytes): (&str, usize), shape: &[usize]) {
        let start = self.end;
        self.end += bytes * shape.iter().product::<usize>();
        self.header.insert(name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": [start, self.end]}));
    }

    pub fn program(self, config: &Value) -> Program {
        tokmill_models::load(self.write(config).path()).unwrap().program
    }

    pub fn pooling_program(self, config: &Value) -> Program {
        let folder = self.write(config);
        let pooling = Pooling::read(folder.path(), &ConfigOverrides::default(), Conversion::Pool).unwrap();
        pooling.load(|_| None).unwrap().program
    }

    fn write(self, config: &Value) -> TempDir {
        let header = Value::Object(self.header).to_string();
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let mut file = File::create(folder.path().join("model.safetensors")).unwrap();
        file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
        file.set_len((8 + header.len() + self.end) as u64).unwrap();
        folder
    }
}
