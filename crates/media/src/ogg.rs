//! Checks an Ogg file's pages. The reader would skip a damaged one, and close up the gap.

use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

const CAPTURE: &[u8] = b"OggS";

/// Other formats pass.
pub fn is_whole(mut bytes: &[u8]) -> bool {
    let mut may_end = true;
    while bytes.starts_with(CAPTURE) {
        let Some(page) = page(bytes) else { return false };
        bytes = &bytes[page.len()..];
        // A tag may follow a stream's last page.
        may_end = bytes.is_empty() || page[5] & 4 != 0;
    }
    may_end
}

/// The first page, if its checksum is right.
fn page(bytes: &[u8]) -> Option<&[u8]> {
    let lengths = bytes.get(27..27 + usize::from(*bytes.get(26)?))?;
    let page = bytes.get(..27 + lengths.iter().map(|&len| 1 + usize::from(len)).sum::<usize>())?;
    let mut checksum = Crc32::new(0);
    [&page[..22], &[0; 4], &page[26..]].iter().for_each(|part| checksum.process_buf_bytes(part));
    (checksum.crc().to_le_bytes() == page[22..26]).then_some(page)
}
