//! Headers that are damaged in each way. Whole models are in `tests/test_gguf.py`.

use std::sync::Arc;

use tokmill_program::Weight;

use crate::{Header, PartName, Tensor};

/// Written by `tests/gguf_files.py`: a tensor of each type, and the values that the `gguf` package reads from it.
const TYPES: &[u8] = include_bytes!("types.gguf");

fn read(file: &[u8]) -> anyhow::Result<Header> {
    Header::read(file, file.len() as u64)
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn key(name: &str, kind: u32, value: &[u8]) -> Vec<u8> {
    [&text(name), &kind.to_le_bytes()[..], value].concat()
}

fn list(name: &str, kind: u32, count: u64, values: &[u8]) -> Vec<u8> {
    key(name, 9, &[&kind.to_le_bytes()[..], &count.to_le_bytes(), values].concat())
}

fn tensor(name: &str, shape: &[u64], kind: u32, offset: u64) -> Vec<u8> {
    let lens: Vec<u8> = shape.iter().flat_map(|len| len.to_le_bytes()).collect();
    [&key(name, shape.len() as u32, &lens), &kind.to_le_bytes()[..], &offset.to_le_bytes()].concat()
}

/// With a kilobyte after its header.
fn file(keys: &[Vec<u8>], tensors: &[Vec<u8>]) -> Vec<u8> {
    let counts = [tensors, keys].map(|entries| (entries.len() as u64).to_le_bytes());
    [b"GGUF\x03\0\0\0", counts.as_flattened(), &keys.concat(), &tensors.concat(), &[0; 1024]].concat()
}

#[test]
fn every_type_has_the_values_that_the_gguf_package_reads() {
    let (tensors, storage) = (read(TYPES).unwrap().tensors, Arc::new(TYPES.to_vec()));
    let bits = |Tensor { name, shape, format, offset }: &Tensor| {
        let weight = Weight::new(name, [shape[0], shape[1]], format.clone(), storage.clone(), *offset as usize);
        (0..weight.rows).flat_map(|row| weight.row(row)).map(f32::to_bits).collect::<Vec<_>>()
    };
    assert_eq!(tensors.len(), 2 * 18);
    for [stored, values] in tensors.as_chunks().0 {
        assert_eq!(bits(stored), bits(values), "{}", stored.name);
    }
}

#[test]
fn keys_and_tensors_are_read_as_written() {
    let keys = [
        key("general.alignment", 4, &256u32.to_le_bytes()),
        key("small", 1, &[0xff]),
        key("on", 7, &[1]),
        list("words", 8, 2, &[text("é"), text("")].concat()),
        list("numbers", 3, 2, &[0xfe, 0xff, 7, 0]),
    ];
    let header = read(&file(&keys, &[tensor("w", &[32, 2], 8, 256)])).unwrap();
    assert_eq!((header.get("small").unwrap(), header.get("on").unwrap()), (Some(-1), Some(true)));
    assert_eq!(header.texts("words").unwrap(), ["é", ""]);
    assert_eq!(header.numbers("numbers").unwrap(), [-2.0, 7.0]);
    assert_eq!((&header.tensors[0].shape[..], header.tensors[0].offset), (&[2, 32][..], 512));
    assert!(header.get::<u32>("small").is_err() && header.get::<u32>("numbers").is_err());
    assert!(header.texts("numbers").is_err() && header.numbers("small").is_err());
}

#[test]
fn a_bad_file_is_refused_with_the_cause() {
    let on = key("on", 7, &[1]);
    let cases: [(&[u8], &str); _] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"tjgg\x03\0\0\0", "GGML format"),
        (b"PK\x03\x04....", r#"starts with "PK\x03\x04""#),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\x03\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff", "18446744073709551615 tensors"),
        (&file(&[key("name", 8, &(1u64 << 40).to_le_bytes())], &[]), "cannot read name: it announces 1099511627776"),
        (&file(&[list("words", 8, u64::MAX, &[])], &[]), "cannot read words"),
        (&file(&[list("deep", 9, 1, &[])], &[]), "list of lists"),
        (&file(&[key("odd", 13, &[])], &[]), "type is 13"),
        (&file(&[key("a\n\x1b", 7, &[1])], &[]), r#""a\n\u{1b}" for a name"#),
        (&file(&[on.clone(), on], &[]), "has on twice"),
        (&file(&[key("general.alignment", 4, &[0; 4])], &[]), "general.alignment is 0"),
        (&file(&[], &[tensor("w", &[1; 5], 0, 0)]), "w has 5 dimensions"),
        (&file(&[], &[tensor("w", &[1 << 32, 1 << 32], 0, 0)]), "impossible shape"),
        (&file(&[], &[tensor("w", &[4, 0], 0, 0)]), "impossible shape [0, 4]"),
        (&file(&[], &[tensor("w", &[256], 16, 0)]), "w has the type IQ2_XXS"),
        (&file(&[], &[tensor("w", &[256], 34, 0)]), "w has the type TQ1_0"),
        (&file(&[], &[tensor("w", &[32], 900, 0)]), "w has the type number 900"),
        (&file(&[], &[tensor("w", &[128, 2], 12, 0)]), "rows of 128 values, but Q4_K has blocks of 256"),
        (&file(&[], &[tensor("w", &[4], 0, 8)]), "w is at 8"),
        (&file(&[], &[tensor("a", &[9], 0, 0), tensor("b", &[1], 0, 32)]), "b overlaps a"),
        (&file(&[], &[tensor("w", &[257], 0, 0)]), "w ends past"),
        (&file(&[], &[tensor("w", &[8], 0, u64::MAX - 31)]), "w ends past"),
    ];
    for (file, cause) in cases {
        let error = format!("{:#}", read(file).err().expect(cause));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_count_that_a_large_file_could_hold_is_refused_before_it_is_read() {
    let start = file(&[list("numbers", 0, 1 << 30, &[])], &[]);
    assert!(format!("{:#}", Header::read(&start[..], 1 << 40).err().unwrap()).contains("may take 256 MiB"));
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    for len in (1..1000).chain([TYPES.len() / 2, TYPES.len() - 1]) {
        let error = format!("{:#}", read(&TYPES[..len]).err().unwrap());
        assert!(error.contains("cut short"), "{len}: {error}");
    }
}

#[test]
fn no_damaged_byte_puts_a_tensor_outside_the_file() {
    for (at, byte) in (0..1000).flat_map(|at| [0, 1, 0x7f, 0xff].map(|byte| (at, byte))) {
        let mut file = TYPES.to_vec();
        file[at] = byte;
        for tensor in read(&file).unwrap_or_default().tensors {
            assert!(tensor.offset as usize + tensor.format.bytes(tensor.shape.iter().product()) <= file.len());
        }
    }
}

#[test]
fn a_part_names_the_others() {
    let all: Vec<_> = PartName::parse("Q8/a-b-00002-of-00002.gguf").unwrap().all().collect();
    assert_eq!(all, ["Q8/a-b-00001-of-00002.gguf", "Q8/a-b-00002-of-00002.gguf"]);
    for whole in ["a.gguf", "best-1-of-2.gguf", "a-00003-of-00002.gguf", "a-00000-of-00000.gguf"] {
        assert!(PartName::parse(whole).is_none(), "{whole}");
    }
}
