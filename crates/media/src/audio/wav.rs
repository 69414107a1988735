//! The headers of WAV files, and of streams whose length is not known when they start.

/// Programs that write to a pipe put zero for the length, or something at least this large.
const UNKNOWN: u32 = 0x7fff_0000;

/// What goes before [`Sound::pcm16`](crate::Sound::pcm16). A stream of unknown length has no `samples`.
pub fn wav_header(rate: u32, samples: Option<usize>) -> Vec<u8> {
    let data = samples.and_then(|samples| u32::try_from(2 * samples).ok()).unwrap_or(u32::MAX);
    let format = [
        &1_u16.to_le_bytes()[..],  // PCM
        &1_u16.to_le_bytes(),      // Channels
        &rate.to_le_bytes(),       // Frames a second
        &(2 * rate).to_le_bytes(), // Bytes a second
        &2_u16.to_le_bytes(),      // Bytes a frame
        &16_u16.to_le_bytes(),     // Bits a sample
    ]
    .concat();
    let riff_len = data.saturating_add(36).to_le_bytes();
    let format_len = (format.len() as u32).to_le_bytes();
    [b"RIFF", &riff_len[..], b"WAVEfmt ", &format_len, &format, b"data", &data.to_le_bytes()].concat()
}

/// Writes the true length into the header of a WAV stream. Other formats are left as they are.
pub fn fill_in_length(bytes: &mut [u8]) {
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
