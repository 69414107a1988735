//! Opus, as browsers and messengers record it. Symphonia finds its packets, but has no decoder for them.

use anyhow::{Context, Result, anyhow, ensure};
use rusty_opus::OpusDecoder;
use rusty_opus::repacketizer::{nb_frames, samples_per_frame};
use symphonia::core::packet::Packet;

/// A stream's header and timestamps count samples at this rate, whatever it was recorded at.
pub const RATE: u32 = 48_000;

/// The start of the `OpusHead` that every container has.
const HEADER_BYTES: usize = 19;

pub struct Opus {
    decoder: Box<OpusDecoder>,
    pub channels: usize,
    /// The frames of the encoder's lead-in that are yet to be dropped.
    pre_skip: usize,
    gain: f32,
}

impl Opus {
    pub fn new(header: Option<&[u8]>) -> Result<Self> {
        let header = header.and_then(|header| header.first_chunk::<HEADER_BYTES>());
        let header = header.context("the Opus audio has no header; encode it again")?;
        let [.., version, channels, skip_0, skip_1, _, _, _, _, gain_0, gain_1, mapping_family] = *header;
        ensure!(
            mapping_family == 0 && (1..=2).contains(&channels),
            "the audio is Opus with {channels} channels in mapping family {mapping_family}; mix it down to stereo"
        );
        // MP4 has version 0 of the header, which is big-endian.
        let number = if version == 0 { u16::from_be_bytes } else { u16::from_le_bytes };
        let decibels = f32::from(number([gain_0, gain_1]).cast_signed()) / 256.0;
        Ok(Self {
            decoder: OpusDecoder::new(RATE as i32, channels.into()).map_err(damaged)?.into(),
            channels: channels.into(),
            pre_skip: number([skip_0, skip_1]).into(),
            gain: 10_f32.powf(decibels / 20.0),
        })
    }

    /// Replaces `samples` with the packet's, interleaved.
    pub fn decode(&mut self, packet: &Packet, samples: &mut Vec<f32>) -> Result<()> {
        let frames = frames(&packet.data)?;
        samples.clear();
        samples.resize(frames * self.channels, 0.0);
        let frames = self.decoder.decode(&packet.data, frames, samples).map_err(damaged)?;

        let end = frames.saturating_sub(packet.trim_end.get() as usize);
        let start = self.pre_skip.min(end);
        self.pre_skip -= start;
        samples.truncate(end * self.channels);
        samples.drain(..start * self.channels);
        samples.iter_mut().for_each(|sample| *sample *= self.gain);
        Ok(())
    }
}

/// The frames that a packet decodes to. Matroska need not state that.
pub fn frames(packet: &[u8]) -> Result<usize> {
    let count = nb_frames(packet).map_err(damaged)?;
    Ok((count * samples_per_frame(packet[0], RATE as i32)) as usize)
}

fn damaged(error: rusty_opus::Error) -> anyhow::Error {
    anyhow!("the audio is damaged ({error}); encode it again")
}
