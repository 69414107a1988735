//! The headers of WAV files, and of streams whose length is not known when they start.

/// Programs that write to a pipe put zero for the length, or something at least this large.
const UNKNOWN: u32 = 0x7fff_0000;

/// What goes before [`Sound::pcm16`](crate::Sound::pcm16). A stream of unknown length has no `samples`.
pub fn wav_header(rate: u32, samples: Option<usize>) -> Vec<u8> {
    let data = samples.and_then(|samples| u32::try_from(2 * samples).ok()).unwrap_or(u32::MAX);
    let [riff, data, format, rate, bytes_a_second] =
        [data.saturating_add(36), data, 16, rate, 2 * rate].map(u32::to_le_bytes);
    let [pcm, channels, block, bits] = [1, 1, 2, 16].map(u16::to_le_bytes);
    let format = [&format[..], &pcm, &channels, &rate, &bytes_a_second, &block, &bits].concat();
    [b"RIFF", &riff[..], b"WAVEfmt ", &format, b"data", &data].concat()
}

/// Writes the true length into the header of a WAV stream. Other formats are left as they are.
pub fn settle_length(bytes: &mut [u8]) {
    if !bytes.starts_with(b"RIFF") || bytes.get(8..12) != Some(b"WAVE") {
        return;
    }
    // Writers often get the outer length wrong, and nothing needs it.
    bytes[4..8].fill(0xff);
    let mut rest = &mut bytes[12..];
    while let Some(([name @ .., a, b, c, d], body)) = rest.split_first_chunk_mut::<8>() {
        let len = u32::from_le_bytes([*a, *b, *c, *d]);
        if name == b"data" {
            if len == 0 || len >= UNKNOWN {
                [*a, *b, *c, *d] = (body.len() as u32).to_le_bytes();
            }
            return;
        }
        rest = body.get_mut((len as usize).next_multiple_of(2)..).unwrap_or_default();
    }
}
