//! Finds the packets of an audio file, and holds them to the limits.

use std::io::{Cursor, ErrorKind};

use anyhow::{Context, Result, anyhow, bail, ensure};
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;

use crate::resampler::check_rate;

pub const MAX_SOUND_BYTES: usize = 64 << 20;
pub const MAX_SOUND_SECONDS: u32 = 3600;
pub const MAX_CHANNELS: usize = 32;
/// Over all channels, which is an hour of 5.1 at 48 kHz. Silence packs so well that the other limits allow far more.
pub const MAX_SOUND_SAMPLES: u64 = 1 << 30;
const ADVICE: &str = "send WAV, MP3, FLAC, Ogg Vorbis or M4A";
pub const SHORT: &str = "the audio is damaged or cut short; send the whole file, or encode it again";

pub struct Demuxer<'a> {
    reader: Box<dyn FormatReader + 'a>,
    track: Track,
    /// The frames of padding that are yet to be trimmed.
    padding: u64,
    pub decoder: Box<dyn AudioDecoder>,
    pub rate: u32,
}

impl<'a> Demuxer<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        // The probe searches for a start that it knows, and may take a chance match in one of these for MP3.
        if let Some(name) = other_format(bytes) {
            bail!("the audio is in {name} format; {ADVICE}");
        }
        // Taggers put ID3v1 at the end of any file, and FLAC's reader would take it for a broken frame.
        let may_be_flac = bytes.starts_with(b"fLaC") || bytes.starts_with(b"ID3");
        let tagged = bytes.split_last_chunk::<128>().filter(|(_, tag)| may_be_flac && tag.starts_with(b"TAG"));
        let bytes = tagged.map_or(bytes, |(audio, _)| audio);
        let source = MediaSourceStream::new(Box::new(Cursor::new(bytes)), Default::default());
        let reader =
            symphonia::default::get_probe().probe(&Hint::new(), source, Default::default(), Default::default());
        let reader = reader.map_err(explain)?;
        let track = reader.default_track(TrackType::Audio).cloned();
        let codec = track.as_ref().and_then(|track| track.codec_params.as_ref()?.audio().cloned());
        let (track, codec) = track.zip(codec).with_context(|| format!("the file has no audio to read; {ADVICE}"))?;
        ensure!(codec.codec != CODEC_ID_OPUS, "the audio is in Opus format; {ADVICE}");
        let decoder =
            symphonia::default::get_codecs().make_audio_decoder(&codec, &Default::default()).map_err(explain)?;
        // The codec's own header overrules the container's, where M4A has no room for a high rate.
        let rate = Some(decoder.last_decoded().spec().rate()).filter(|&rate| rate > 0).or(codec.sample_rate);
        let rate = check_rate(rate.unwrap_or(0))?;
        Ok(Self { reader, padding: track.padding.unwrap_or(0).into(), track, decoder, rate })
    }

    pub fn next(&mut self) -> Result<Option<Packet>> {
        loop {
            match self.reader.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track.id => {}
                Ok(Some(packet)) if self.is_mp3() => return Ok(Some(self.untrim(packet))),
                packet => return packet.map_err(explain),
            }
        }
    }

    fn is_mp3(&self) -> bool {
        self.decoder.codec_params().codec == CODEC_ID_MP3
    }

    /// The MP3 reader trims all that lies past the length it expects, which falls short if it was guessed or if files
    /// were joined. Only the encoder's padding should go.
    fn untrim(&mut self, mut packet: Packet) -> Packet {
        let trim = packet.trim_end.get().min(self.padding);
        self.padding -= trim;
        packet.trim_end = trim.into();
        packet
    }

    /// Refuses a file that is too long, or shorter than it says, without decoding any of it. Otherwise gives its seconds.
    pub fn survey(mut self) -> Result<f64> {
        let rate = self.rate;
        let channels = self.decoder.codec_params().channels.as_ref().map_or(1, |channels| channels.count());
        // Without the tag that also gives its delay, the length of an MP3 file may be a guess from its first frames.
        let stated = self.track.num_frames.filter(|_| !self.is_mp3() || self.track.delay.is_some()).unwrap_or(0);
        check_size(stated, rate, channels)?;
        let tick = self
            .track
            .time_base
            .map_or(1.0, |base| f64::from(rate) * f64::from(base.numer.get()) / f64::from(base.denom.get()));
        let mut frames = 0.0;
        while let Some(packet) = self.next()? {
            // The MP3 reader counts what will be trimmed.
            let trimmed = if self.is_mp3() { packet.trim_start.get() + packet.trim_end.get() } else { 0 };
            frames += packet.dur.get().saturating_sub(trimmed) as f64 * tick;
            check_size(frames as u64, rate, channels)?;
        }
        let [found, stated] = [frames, stated as f64].map(|frames| frames / f64::from(rate));
        // Containers differ on whether the encoder's padding counts.
        ensure!(
            found + 0.2 >= stated,
            "the audio is damaged or cut short: it has {found:.1} of its {stated:.1} seconds"
        );
        Ok(found)
    }
}

pub fn check_size(frames: u64, rate: u32, channels: usize) -> Result<()> {
    ensure!(channels <= MAX_CHANNELS, "the audio has {channels} channels, the limit is {MAX_CHANNELS}; mix it down");
    let seconds = frames.div_ceil(rate.into());
    ensure!(
        seconds <= MAX_SOUND_SECONDS.into(),
        "the audio lasts {seconds} seconds or more, the limit is {MAX_SOUND_SECONDS}; send it in parts"
    );
    let samples = frames * channels as u64;
    ensure!(
        samples <= MAX_SOUND_SAMPLES,
        "the audio has {samples} samples or more, the limit is {MAX_SOUND_SAMPLES}; lower its rate or mix it down"
    );
    Ok(())
}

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
        Error::Unsupported("isomp4: missing moov atom") => anyhow!(SHORT),
        Error::DecodeError("mpa: invalid audio buffer signal spec for packet") => {
            anyhow!("the audio changes its rate or its channels; encode it again")
        }
        Error::Unsupported(what) => anyhow!("the audio is in an unknown or unsupported format ({what}); {ADVICE}"),
        Error::ResetRequired => anyhow!("the audio is several streams in a row; send them one at a time"),
        Error::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => anyhow!(SHORT),
        error => anyhow!("the audio is damaged ({error}); encode it again"),
    }
}

fn other_format(bytes: &[u8]) -> Option<&'static str> {
    Some(match bytes.first_chunk()? {
        b"\x1a\x45\xdf\xa3" => "WebM or Matroska",
        b"\x30\x26\xb2\x75" => "WMA",
        b"FORM" => "AIFF",
        b"caff" => "CAF",
        b"#!AM" => "AMR",
        b"RF64" => "RF64",
        _ => return None,
    })
}
