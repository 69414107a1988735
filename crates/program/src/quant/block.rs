//! The one form that every low-bit layout is read into.

use super::scheme::{MAX_BLOCK, Number, RUN, Scheme, Zero};

/// A block with its bit fields taken apart. What its scheme lacks is zero, and so is what lies past the end of its row.
pub struct Block {
    pub scheme: Scheme,
    /// The bits of a number of the scheme's type.
    pub scale: u32,
    /// The zero point, or the bits of the offset.
    pub zero: u16,
    /// For each group in turn, the factor of the scale, and then that of the offset if there is one.
    pub factors: [u8; 4 * MAX_BLOCK / RUN],
    pub codes: [u8; MAX_BLOCK],
}

impl Block {
    #[inline(always)]
    pub fn empty(scheme: Scheme) -> Self {
        Self { scheme, scale: 0, zero: 0, factors: [0; _], codes: [0; _] }
    }

    /// Writes its first values, as many as `out` holds. This defines them for every platform.
    pub fn decode(&self, out: &mut [f32]) {
        let Scheme { codes, factors, .. } = self.scheme;
        let (zero, offset) = match self.scheme.zero {
            Zero::Symmetric => (f32::from(1u8 << (codes.bits() - 1)), None),
            Zero::Point => (f32::from(self.zero), None),
            Zero::Offset => (0.0, Some(Number::F16.decode(self.zero.into()))),
        };
        let scale = self.scheme.scale.decode(self.scale);
        let len = factors.map_or(self.scheme.block, |factors| factors.group);
        for (group, (out, stored)) in out.chunks_mut(len).zip(self.codes.chunks(len)).enumerate() {
            let own = &self.factors[group * self.scheme.part_factors()..];
            let factor = |which: usize| factors.map_or(1.0, |factors| factors.number.decode(own[which].into()));
            let step = scale * factor(0);
            let offset = offset.map_or(0.0, |offset| offset * factor(1));
            let pairs = out.iter_mut().zip(stored);
            match codes.levels() {
                None => pairs.for_each(|(out, &code)| *out = step * (f32::from(code) - zero) - offset),
                Some(levels) => pairs.for_each(|(out, &code)| {
                    *out = step * (f32::from(levels[usize::from(code & 15)]) * codes.unit()) - offset;
                }),
            }
        }
    }

    pub fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.scheme.block];
        self.decode(&mut values);
        values
    }
}
