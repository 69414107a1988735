//! The files of one model: a whole one, or the parts of a split one.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::Header;

pub struct Part {
    /// Without its folder.
    pub name: String,
    pub file: File,
    pub header: Header,
}

/// A name such as `model-00002-of-00003.gguf`.
#[derive(Clone, Copy)]
pub struct PartName<'a> {
    pub stem: &'a str,
    pub count: u16,
    extension: &'a str,
}

impl<'a> PartName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (rest, extension) = name.rsplit_once('.')?;
        let (rest, count) = rest.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let [number, count] = [number, count].map(|digits| digits.parse().ok().filter(|_| digits.len() == 5));
        (1..=count?).contains(&number?).then_some(Self { stem, count: count?, extension })
    }

    /// The names of all the parts, in order.
    pub fn all(self) -> impl Iterator<Item = String> {
        let Self { stem, count, extension } = self;
        (1..=count).map(move |number| format!("{stem}-{number:05}-of-{count:05}.{extension}"))
    }
}

/// Every part of the model that `path` is a part of, in order. The first has the model's keys.
pub fn open(path: &Path) -> Result<Vec<Part>> {
    let given = Part::open(path)?;
    let count = given.header.get::<u16>("split.count")?.unwrap_or(1);
    if count <= 1 {
        return Ok(vec![given]);
    }
    let names = PartName::parse(&given.name).filter(|name| name.count == count).with_context(|| {
        format!("it is one of {count} parts, so its name must end as -00001-of-{count:05}.gguf does; rename it")
    })?;
    let open = |(index, name): (u16, String)| {
        let path = path.with_file_name(&name);
        ensure!(path.exists(), "its part {name} is missing; put all {count} parts in one folder");
        let part = Part::open(&path).with_context(|| format!("cannot read its part {name}"))?;
        let place = [part.header.get("split.no")?, part.header.get("split.count")?];
        ensure!(place == [Some(index), Some(count)], "{name} is not part {} of {count}, by its own keys", index + 1);
        Ok(part)
    };
    let parts = (0..count).zip(names.all()).map(open).collect::<Result<Vec<_>>>()?;
    let found: usize = parts.iter().map(|part| part.header.tensors.len()).sum();
    for part in &parts {
        let stated = part.header.get("split.tensors.count")?.unwrap_or(found);
        ensure!(stated == found, "its parts have {found} tensors, but {} is of a model with {stated}", part.name);
    }
    Ok(parts)
}

impl Part {
    fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let header = Header::read(BufReader::new(&file), file.metadata()?.len())?;
        Ok(Self { name: path.file_name().unwrap_or_default().to_string_lossy().into(), file, header })
    }
}
