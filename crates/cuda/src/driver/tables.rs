//! Generates `tables.cuh`: what the codes of low-bit weights stand for, as `low_bit.cuh` looks it up.

use tokmill_program::quant::Codes;

pub fn header() -> String {
    let mut header = String::new();
    // Four levels to a word, each counted from -128.
    let levels = Codes::Iq4.levels().expect("IQ4 has levels").map(|level| level as u8 ^ 0x80);
    for (index, four) in levels.as_chunks().0.iter().enumerate() {
        header += &format!("constexpr u32 IQ4_LEVELS_{index} = {}u;\n", u32::from_le_bytes(*four));
    }
    // An entry's four magnitudes, as two pairs of bf16.
    for (name, codes) in [("IQ3_S", Codes::Iq3S), ("IQ3_XXS", Codes::Iq3Xxs)] {
        let levels = codes.levels().expect("IQ3 has levels");
        let magnitude = |digits: u16| (f32::from(levels[usize::from(digits & 7)]) * codes.unit()).to_bits() >> 16;
        let halves = codes.codebook().into_iter().flatten().flat_map(|&entry| [entry, entry >> 6]);
        let pairs: Vec<_> =
            halves.map(|digits| (magnitude(digits) | magnitude(digits >> 3) << 16).to_string()).collect();
        header += &format!("[[maybe_unused]] __device__ const u32 {name}_PAIRS[] = {{{}}};\n", pairs.join(", "));
    }
    header
}
