//! The numbers and strings of a header, read without trusting any count or length.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// The most memory that a header may take. One with the largest of vocabularies takes a fifth of it.
const BUDGET_MIB: u64 = 256;
const MAX_NAME_BYTES: usize = 256;

pub const CUT_SHORT: &str = "it is cut short or damaged; download or copy it again";

pub struct Reader<R> {
    source: R,
    pub position: u64,
    len: u64,
    budget: u64,
}

impl<R: Read> Reader<R> {
    /// `source` has `len` bytes.
    pub fn new(source: R, len: u64) -> Self {
        Self { source, position: 0, len, budget: BUDGET_MIB << 20 }
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.position += bytes.len() as u64;
        ensure!(self.position <= self.len, "it ends within its header, after {} bytes, so {CUT_SHORT}", self.len);
        Ok(self.source.read_exact(bytes)?)
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// A count of `things` that follow, each of which will be kept as a `T`.
    pub fn count<T>(&mut self, things: &str) -> Result<usize> {
        let (count, left) = (self.u64()?, self.len - self.position);
        ensure!(count <= left, "it announces {count} {things} where {left} bytes are left, so {CUT_SHORT}");
        self.budget = (self.budget.checked_sub(count.saturating_mul(size_of::<T>() as u64)))
            .with_context(|| format!("it announces {count} {things}, but a header may take {BUDGET_MIB} MiB"))?;
        Ok(count as usize)
    }

    /// Bytes that are not UTF-8 become U+FFFD.
    pub fn text(&mut self) -> Result<String> {
        let mut bytes = vec![0; self.count::<u8>("bytes of text")?];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }

    /// Of a key or a tensor. It is safe to print.
    pub fn name(&mut self) -> Result<String> {
        let name = self.text()?;
        let is_plain = (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
        ensure!(is_plain, "it has {} for a name, so it is damaged", crate::quote(&name));
        Ok(name)
    }

    /// A value of any type but the list.
    pub fn value(&mut self, kind: u32) -> Result<Value> {
        // As null, which is what JSON makes of NaN, it would count as absent.
        let float = |float: f64| if float.is_finite() { float.into() } else { float.to_string().into() };
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            9 => bail!("it is a list of lists, which is not supported"),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            _ => bail!("its type is {kind}, which GGUF does not have"),
        })
    }
}
