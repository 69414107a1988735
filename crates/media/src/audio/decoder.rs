//! Turns packets into samples, whatever their codec.

use anyhow::{Result, ensure};
use symphonia::core::codecs::audio::well_known::CODEC_ID_OPUS;
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder};
use symphonia::core::packet::Packet;

use super::errors::explain;
use super::opus::{self, Opus};
use super::resampler::check_rate;

pub struct Decoder {
    codec: Codec,
    pub rate: u32,
    /// As the file's header has it.
    pub channels: usize,
}

enum Codec {
    Symphonia(Box<dyn AudioDecoder>),
    Opus(Opus),
}

impl Decoder {
    pub fn new(parameters: &AudioCodecParameters) -> Result<Self> {
        if parameters.codec == CODEC_ID_OPUS {
            let opus = Opus::new(parameters.extra_data.as_deref())?;
            return Ok(Self { rate: opus::RATE, channels: opus.channels, codec: Codec::Opus(opus) });
        }
        let decoder = symphonia::default::get_codecs().make_audio_decoder(parameters, &Default::default());
        let decoder = decoder.map_err(explain)?;
        // The codec's own header overrules the container's, where M4A has no room for a high rate.
        let rate = Some(decoder.last_decoded().spec().rate()).filter(|&rate| rate > 0).or(parameters.sample_rate);
        let channels = decoder.codec_params().channels.as_ref().map_or(1, |channels| channels.count());
        Ok(Self { rate: check_rate(rate.unwrap_or(0))?, channels, codec: Codec::Symphonia(decoder) })
    }

    /// Replaces `samples` with the packet's, interleaved. Returns their channels.
    pub fn decode(&mut self, packet: &Packet, samples: &mut Vec<f32>) -> Result<usize> {
        match &mut self.codec {
            Codec::Opus(opus) => opus.decode(packet, samples).map(|()| opus.channels),
            Codec::Symphonia(decoder) => {
                let block = decoder.decode(packet).map_err(explain)?;
                let now = block.spec().rate();
                ensure!(now == self.rate, "the audio changes its rate from {} to {now} Hz; encode it again", self.rate);
                block.copy_to_vec_interleaved(samples);
                Ok(block.spec().channels().count())
            }
        }
    }
}
