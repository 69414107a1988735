//! The start of one file: its keys, and where its tensors are.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::reader::Reader;
use crate::tensor::{self, Tensor};

pub const MAGIC: [u8; 4] = *b"GGUF";
const TEXT: u32 = 8;
const LIST: u32 = 9;

#[derive(Default)]
pub struct Header {
    /// The keys that have one value.
    pub settings: Map<String, Value>,
    pub lists: BTreeMap<String, List>,
    /// They lie within the file, and apart.
    pub tensors: Vec<Tensor>,
}

pub enum List {
    Texts(Vec<String>),
    /// True is 1, and false 0. What else is not a finite number is NaN.
    Numbers(Vec<f64>),
}

impl Header {
    /// Reads no further than the header's end. `len` is the size of the whole file.
    pub fn read(source: impl Read, len: u64) -> Result<Self> {
        ensure!(len > 0, "it is empty; download or copy it again");
        let mut reader = Reader::new(source, len);
        check_start(&mut reader)?;
        let tensors = reader.count::<Tensor>("tensors")?;
        let mut header = Self::default();
        for _ in 0..reader.count::<(String, Value)>("keys")? {
            let key = reader.name()?;
            ensure!(!header.settings.contains_key(&key) && !header.lists.contains_key(&key), "it has {key} twice");
            header.read_value(&key, &mut reader).with_context(|| format!("cannot read {key}"))?;
        }
        for _ in 0..tensors {
            header.tensors.push(Tensor::read(&mut reader)?);
        }
        let alignment = header.get::<u32>("general.alignment")?.unwrap_or(32);
        ensure!(alignment.is_power_of_two(), "general.alignment is {alignment}, which is not a power of two");
        tensor::place(&mut header.tensors, reader.position, alignment.into(), len)?;
        Ok(header)
    }

    fn read_value(&mut self, key: &str, reader: &mut Reader<impl Read>) -> Result<()> {
        let kind = reader.u32()?;
        if kind != LIST {
            self.settings.insert(key.into(), reader.value(kind)?);
            return Ok(());
        }
        let list = match reader.u32()? {
            TEXT => List::Texts((0..reader.count::<String>("texts")?).map(|_| reader.text()).collect::<Result<_>>()?),
            kind => {
                let values = (0..reader.count::<f64>("numbers")?).map(|_| reader.value(kind));
                let number = |value: Value| value.as_f64().or(value.as_bool().map(f64::from)).unwrap_or(f64::NAN);
                List::Numbers(values.map(|value| value.map(number)).collect::<Result<_>>()?)
            }
        };
        self.lists.insert(key.into(), list);
        Ok(())
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        ensure!(!self.lists.contains_key(key), "{key} is a list, but must be one value");
        self.settings.get(key).map(T::deserialize).transpose().context(key.to_owned())
    }

    /// Empty if the key is absent.
    pub fn texts(&self, key: &str) -> Result<&[String]> {
        match self.lists.get(key) {
            Some(List::Texts(texts)) => Ok(texts),
            None if !self.settings.contains_key(key) => Ok(&[]),
            _ => bail!("{key} is not a list of texts"),
        }
    }

    /// Empty if the key is absent.
    pub fn numbers(&self, key: &str) -> Result<&[f64]> {
        match self.lists.get(key) {
            Some(List::Numbers(numbers)) => Ok(numbers),
            None if !self.settings.contains_key(key) => Ok(&[]),
            _ => bail!("{key} is not a list of numbers"),
        }
    }
}

fn check_start(reader: &mut Reader<impl Read>) -> Result<()> {
    let start = reader.bytes()?;
    match &start {
        &MAGIC => {}
        b"vers" => bail!("it is a Git LFS pointer; run `git lfs pull`"),
        b"lmgg" | b"fmgg" | b"tjgg" => bail!("it is in the GGML format, which came before GGUF; get a GGUF file"),
        _ if start.trim_ascii_start().starts_with(b"<") => bail!("it is a web page; download the file itself"),
        _ => bail!("it is not a GGUF file: it starts with \"{}\"", start.escape_ascii()),
    }
    match reader.u32()? {
        2 | 3 => Ok(()),
        version if (1..=3).contains(&version.swap_bytes()) => bail!("it is big-endian; get a little-endian file"),
        version => bail!("it has GGUF version {version}, but the supported versions are 2 and 3"),
    }
}

/// The start of a text from a file, made safe to print.
pub fn quote(text: &str) -> String {
    let end = text.floor_char_boundary(64);
    format!("{:?}{}", &text[..end], if end < text.len() { "..." } else { "" })
}
