//! Small writes to device memory. They gather in pinned memory, and one kernel applies them all.

use std::sync::Arc;

use anyhow::Result;

use crate::abi::{Patch, PatchArgs, Shared};
use crate::driver::{Gpu, Pinned, Stream};
use crate::kernels::Kernels;
use crate::launch::{Launch, Variant};
use crate::memory::Ptr;

/// Room for a step's writes. A step that has more waits for the device each time that the room is full.
const WORDS: usize = 4 << 20;
const PATCHES: usize = 16 << 10;
/// What one block copies.
const PATCH_WORDS: usize = 1024;

pub fn launch(patches: usize, args: PatchArgs) -> Launch {
    Launch::new(Variant::of("rows.cu"), "patch", patches, 256, args)
}

pub struct Patches {
    words: Pinned<u32>,
    patches: Pinned<Patch>,
    used_words: usize,
    used_patches: usize,
    applied: usize,
}

/// Writes take effect at `apply`, in no particular order.
pub struct Writer<'a> {
    room: &'a mut Patches,
    stream: &'a Stream,
    kernels: &'a Kernels,
}

impl Patches {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let (words, patches) = (Pinned::new(gpu, WORDS)?, Pinned::new(gpu, PATCHES)?);
        Ok(Self { words, patches, used_words: 0, used_patches: 0, applied: 0 })
    }

    /// Reuses the room. The device must have finished with everything in it.
    pub fn clear(&mut self) {
        (self.used_words, self.used_patches, self.applied) = (0, 0, 0);
    }

    pub fn writer<'a>(&'a mut self, stream: &'a Stream, kernels: &'a Kernels) -> Writer<'a> {
        Writer { room: self, stream, kernels }
    }
}

impl Writer<'_> {
    pub fn write<T: Shared>(&mut self, to: Ptr<T>, values: &[T]) -> Result<()> {
        const { assert!(size_of::<T>().is_multiple_of(4)) };
        let each = PATCH_WORDS * 4 / size_of::<T>();
        for (index, values) in values.chunks(each).enumerate() {
            let words = size_of_val(values) / 4;
            if self.room.used_words + words > WORDS || self.room.used_patches == PATCHES {
                self.apply()?;
                self.stream.wait()?;
                self.room.clear();
            }
            let room = &mut *self.room;
            let patch =
                Patch { to: Ptr::new(to.at(index * each).0), from: room.used_words as u32, words: words as u32 };
            room.words.write(room.used_words, values);
            room.patches.write(room.used_patches, &[patch]);
            room.used_words += words;
            room.used_patches += 1;
        }
        Ok(())
    }

    pub fn apply(&mut self) -> Result<()> {
        let room = &mut *self.room;
        let args = PatchArgs { patches: room.patches.ptr().at(room.applied), words: room.words.ptr() };
        let count = room.used_patches - room.applied;
        room.applied = room.used_patches;
        if count == 0 { Ok(()) } else { self.kernels.run(self.stream, &[launch(count, args)]) }
    }
}
