//! What to tell a client whose audio cannot be read.

use std::io::ErrorKind;

use anyhow::anyhow;
use symphonia::core::errors::Error;

pub const ADVICE: &str = "send WAV, MP3, FLAC, Ogg, WebM or M4A";
pub const CUT_SHORT: &str = "the audio is damaged or cut short; send the whole file, or encode it again";

pub fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::Unsupported("aac: aac too complex") => {
            anyhow!("the audio is HE-AAC, or AAC with more than two channels; encode it as stereo AAC-LC, or as FLAC")
        }
        Error::Unsupported(what) | Error::DecodeError(what)
            if what.starts_with("wav:") || what.starts_with("riff:") =>
        {
            anyhow!("the WAV file cannot be read ({what}); save it as PCM, with up to 18 channels")
        }
        Error::Unsupported("isomp4: missing moov atom" | "mkv: missing segment element") => anyhow!(CUT_SHORT),
        Error::DecodeError("mpa: invalid audio buffer signal spec for packet") => {
            anyhow!("the audio changes its rate or its channels; encode it again")
        }
        Error::Unsupported(what) => anyhow!("the audio is in an unknown or unsupported format ({what}); {ADVICE}"),
        Error::ResetRequired => anyhow!("the audio is several streams in a row; send them one at a time"),
        Error::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => anyhow!(CUT_SHORT),
        error => anyhow!("the audio is damaged ({error}); encode it again"),
    }
}

/// The name of a format that we know, and do not read.
pub fn other_format(bytes: &[u8]) -> Option<&'static str> {
    Some(match bytes.first_chunk()? {
        b"\x30\x26\xb2\x75" => "WMA",
        b"FORM" => "AIFF",
        b"caff" => "CAF",
        b"#!AM" => "AMR",
        b"RF64" => "RF64",
        _ => return None,
    })
}
