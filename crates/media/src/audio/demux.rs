//! Finds the packets of an audio file, and holds them to the limits.

use std::io::{Cursor, ErrorKind};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use symphonia::core::codecs::audio::AudioCodecId;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::FORMAT_ID_MKV;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;

use super::decoder::Decoder;
use super::errors::{ADVICE, explain, other_format};
use super::opus;

pub const MAX_SOUND_BYTES: usize = 64 << 20;
pub const MAX_SOUND_SECONDS: u32 = 3600;
pub const MAX_CHANNELS: usize = 32;
/// Over all channels, which is an hour of 5.1 at 48 kHz. Silence packs so well that the other limits allow far more.
pub const MAX_SOUND_SAMPLES: u64 = 1 << 30;

/// How much shorter than it says a whole file can be, in seconds. Containers differ on whether the encoder's padding
/// counts, and web pages write a recording's length by the clock.
const SLACK: f64 = 0.2;
const MATROSKA_SLACK: f64 = 1.0;
/// A shorter gap between two of Matroska's packets is the jitter of a clock, and not a pause.
const LEAST_PAUSE_SECONDS: f64 = 0.5;

pub struct Demuxer {
    reader: Box<dyn FormatReader>,
    track: Track,
    codec: AudioCodecId,
    /// The frames of padding that are yet to be trimmed.
    padding: u64,
    /// In ticks: when the audio's first packet starts, and when the latest packet of any track ends.
    first_tick: Option<f64>,
    last_tick: f64,
    pub decoder: Decoder,
}

impl Demuxer {
    pub fn open(bytes: Arc<[u8]>) -> Result<Self> {
        // The probe searches for a start that it knows, and may take a chance match in one of these for MP3.
        if let Some(name) = other_format(&bytes) {
            bail!("the audio is in {name} format; {ADVICE}");
        }
        let source = MediaSourceStream::new(Box::new(Cursor::new(bytes)), Default::default());
        let reader =
            symphonia::default::get_probe().probe(&Hint::new(), source, Default::default(), Default::default());
        let reader = reader.map_err(explain)?;
        let track = reader.default_track(TrackType::Audio).cloned();
        let codec = track.as_ref().and_then(|track| track.codec_params.as_ref()?.audio().cloned());
        let (track, codec) = track.zip(codec).with_context(|| format!("the file has no audio to read; {ADVICE}"))?;
        Ok(Self {
            reader,
            codec: codec.codec,
            padding: track.padding.unwrap_or(0).into(),
            first_tick: None,
            last_tick: 0.0,
            decoder: Decoder::new(&codec)?,
            track,
        })
    }

    /// The audio track's next packet.
    pub fn next(&mut self) -> Result<Option<Packet>> {
        loop {
            let packet = match self.reader.next_packet() {
                Ok(Some(packet)) => packet,
                Ok(None) => return Ok(None),
                // A browser writes as it records, so nothing marks the end.
                Err(Error::IoError(error)) if self.is_matroska() && error.kind() == ErrorKind::UnexpectedEof => {
                    return Ok(None);
                }
                Err(error) => return Err(explain(error)),
            };
            let start = packet.pts.get() as f64;
            self.last_tick = self.last_tick.max(start + packet.dur.get() as f64);
            if packet.track_id == self.track.id {
                self.first_tick.get_or_insert(start);
                return Ok(Some(if self.codec == CODEC_ID_MP3 { self.untrim(packet) } else { packet }));
            }
        }
    }

    /// The frames of silence between the `frames` so far and this packet. Only Matroska leaves silence out.
    pub fn pause_before(&self, packet: &Packet, frames: u64) -> u64 {
        let rate = f64::from(self.decoder.rate);
        let start = (packet.pts.get() as f64 - self.first_tick.unwrap_or(0.0)) * self.tick_seconds();
        let pause = start - frames as f64 / rate;
        if self.is_matroska() && pause >= LEAST_PAUSE_SECONDS { (pause * rate) as u64 } else { 0 }
    }

    fn is_matroska(&self) -> bool {
        self.reader.format_info().format == FORMAT_ID_MKV
    }

    /// The unit of the packets' times.
    fn tick_seconds(&self) -> f64 {
        match self.track.time_base {
            Some(base) => f64::from(base.numer.get()) / f64::from(base.denom.get()),
            None => f64::from(self.decoder.rate).recip(),
        }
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
    pub fn measure(mut self) -> Result<f64> {
        let Decoder { rate, channels, .. } = self.decoder;
        let is_mp3 = self.codec == CODEC_ID_MP3;
        // Without the tag that also gives its delay, the length of an MP3 file may be a guess from its first frames.
        let stated_frames = self.track.num_frames.filter(|_| !is_mp3 || self.track.delay.is_some()).unwrap_or(0);
        check_size(stated_frames, rate, channels)?;

        let mut frames: u64 = 0;
        while let Some(packet) = self.next()? {
            frames = frames.saturating_add(self.pause_before(&packet, frames));
            let own_frames = if self.codec == CODEC_ID_OPUS {
                opus::frames(&packet.data)? as u64
            } else {
                // The MP3 reader counts what will be trimmed.
                let trimmed = if is_mp3 { packet.trim_start.get() + packet.trim_end.get() } else { 0 };
                (packet.dur.get().saturating_sub(trimmed) as f64 * self.tick_seconds() * f64::from(rate)).round() as u64
            };
            frames = frames.saturating_add(own_frames);
            check_size(frames, rate, channels)?;
        }

        let seconds = frames as f64 / f64::from(rate);
        let (found, stated, slack) = if self.is_matroska() {
            // It states one length for all its tracks, if any.
            let stated_ticks = self.reader.media_info().duration.map_or(0, |duration| duration.get());
            (self.last_tick * self.tick_seconds(), stated_ticks as f64 * self.tick_seconds(), MATROSKA_SLACK)
        } else {
            (seconds, stated_frames as f64 / f64::from(rate), SLACK)
        };
        ensure!(
            found + slack >= stated,
            "the audio is damaged or cut short: it has {found:.1} of its {stated:.1} seconds"
        );
        Ok(seconds)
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
