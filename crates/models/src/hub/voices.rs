//! Which of the Piper voices in a repository or a folder is meant.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};

/// Piper's own repository keeps a voice under its language, region, name and quality.
const DEPTH: usize = 4;

/// The voice that `tag` names, or without one the only voice of a place that has no other model. `None` leaves the
/// choice to the other formats.
pub fn choose<'a>(files: &'a [String], tag: Option<&str>) -> Result<Option<&'a str>> {
    let voices = files.iter().filter_map(|file| file.strip_suffix(".json")).filter(|file| file.ends_with(".onnx"));
    let voices: Vec<_> = voices.filter(|voice| files.iter().any(|file| file == voice)).collect();
    let name = |voice: &'a str| voice.rsplit('/').next().unwrap_or(voice).trim_end_matches(".onnx");
    if let Some(&voice) = voices.iter().find(|voice| tag.is_some_and(|tag| name(voice).eq_ignore_ascii_case(tag))) {
        return Ok(Some(voice));
    }
    let has_others = files.iter().any(|file| file.ends_with(".gguf") || file.ends_with(".safetensors"));
    let some =
        || voices.iter().take(8).map(|voice| name(voice).escape_debug().to_string()).collect::<Vec<_>>().join(", ");
    match (&voices[..], tag) {
        _ if has_others || voices.is_empty() => Ok(None),
        (&[only], None) => Ok(Some(only)),
        (_, None) => bail!("add `:` and the name of a voice, such as {}", some()),
        (_, Some(tag)) => bail!("no voice is `{tag}`; their names are like {}", some()),
    }
}

/// The files in and below a folder, as the hub would list them.
pub fn list(folder: &Path) -> Vec<String> {
    let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
    while let Some(inner) = folders.pop() {
        let names = fs::read_dir(folder.join(&inner)).into_iter().flatten().flatten();
        for name in names.filter_map(|entry| Some(format!("{inner}{}", entry.file_name().to_str()?))) {
            if !folder.join(&name).is_dir() {
                files.push(name);
            } else if inner.matches('/').count() < DEPTH {
                folders.push(name + "/");
            }
        }
    }
    files.sort();
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_voice_is_chosen_by_its_name_or_by_being_alone() {
        let files =
            ["en/a-low.onnx", "en/a-low.onnx.json", "b.onnx", "b.onnx.json", "c.onnx", "m.gguf"].map(String::from);
        assert_eq!(choose(&files, Some("A-Low")).unwrap(), Some("en/a-low.onnx"));
        assert_eq!(choose(&files[2..5], None).unwrap(), Some("b.onnx"));
        assert_eq!([None, Some("Q4_K_M")].map(|tag| choose(&files, tag).unwrap()), [None; 2]);
        for tag in [None, Some("c")] {
            assert!(choose(&files[..5], tag).unwrap_err().to_string().ends_with("a-low, b"));
        }
    }
}
