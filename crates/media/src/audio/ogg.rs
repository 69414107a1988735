//! Checks an Ogg file's pages. The reader would skip a damaged one, and close up the gap.

use std::ops::Range;

use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

const CAPTURE: &[u8] = b"OggS";
/// A page's header ends with the count of its segments.
const HEADER_BYTES: usize = 27;
const CHECKSUM: Range<usize> = 22..26;
/// The header's byte of flags, and the flag of a stream's last page.
const FLAGS: usize = 5;
const END_OF_STREAM: u8 = 4;

/// Other formats pass.
pub fn is_whole(mut bytes: &[u8]) -> bool {
    let mut may_end = true;
    while bytes.starts_with(CAPTURE) {
        let Some(page) = page(bytes) else { return false };
        bytes = &bytes[page.len()..];
        // A tag may follow a stream's last page.
        may_end = bytes.is_empty() || page[FLAGS] & END_OF_STREAM != 0;
    }
    may_end
}

/// The first page, if its checksum is right.
fn page(bytes: &[u8]) -> Option<&[u8]> {
    let segments = usize::from(*bytes.get(HEADER_BYTES - 1)?);
    let segment_lengths = bytes.get(HEADER_BYTES..HEADER_BYTES + segments)?;
    let body_len: usize = segment_lengths.iter().copied().map(usize::from).sum();
    let page = bytes.get(..HEADER_BYTES + segments + body_len)?;
    // The checksum is computed with zeros in its own place.
    let mut checksum = Crc32::new(0);
    for part in [&page[..CHECKSUM.start], &[0; 4], &page[CHECKSUM.end..]] {
        checksum.process_buf_bytes(part);
    }
    (checksum.crc().to_le_bytes() == page[CHECKSUM]).then_some(page)
}
