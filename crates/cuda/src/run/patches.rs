//! Small writes to device memory. They gather in pinned memory, and one kernel applies them all.

use std::sync::Arc;

use anyhow::Result;

use crate::abi::{Launch, Patch, PatchArgs, Ptr, Shared, Variant};
use crate::driver::{Gpu, Kernels, Pinned, Stream};

/// The capacity for a step's writes. A step that has more waits for the device each time that it is used up.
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
    patches: &'a mut Patches,
    stream: &'a Stream,
    kernels: &'a Kernels,
}

impl Patches {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let (words, patches) = (Pinned::new(gpu, WORDS)?, Pinned::new(gpu, PATCHES)?);
        Ok(Self { words, patches, used_words: 0, used_patches: 0, applied: 0 })
    }

    /// Reuses the memory. The device must have finished with everything in it.
    pub fn clear(&mut self) {
        (self.used_words, self.used_patches, self.applied) = (0, 0, 0);
    }

    pub fn writer<'a>(&'a mut self, stream: &'a Stream, kernels: &'a Kernels) -> Writer<'a> {
        Writer { patches: self, stream, kernels }
    }
}

impl Writer<'_> {
    pub fn write<T: Shared>(&mut self, to: Ptr<T>, values: &[T]) -> Result<()> {
        const { assert!(size_of::<T>().is_multiple_of(4)) };
        let each = PATCH_WORDS * 4 / size_of::<T>();
        for (index, values) in values.chunks(each).enumerate() {
            let words = size_of_val(values) / 4;
            if self.patches.used_words + words > WORDS || self.patches.used_patches == PATCHES {
                self.apply()?;
                self.stream.wait()?;
                self.patches.clear();
            }
            let staged = &mut *self.patches;
            let patch =
                Patch { to: Ptr::new(to.at(index * each).0), from: staged.used_words as u32, words: words as u32 };
            staged.words.write(staged.used_words, values);
            staged.patches.write(staged.used_patches, &[patch]);
            staged.used_words += words;
            staged.used_patches += 1;
        }
        Ok(())
    }

    /// Applies the writes so far, and then starts a kernel that reads them.
    pub fn apply_and_run(&mut self, launch: Launch) -> Result<()> {
        self.apply()?;
        self.kernels.run(self.stream, &[launch])
    }

    pub fn apply(&mut self) -> Result<()> {
        let staged = &mut *self.patches;
        let args = PatchArgs { patches: staged.patches.ptr().at(staged.applied), words: staged.words.ptr() };
        let count = staged.used_patches - staged.applied;
        staged.applied = staged.used_patches;
        if count == 0 { Ok(()) } else { self.kernels.run(self.stream, &[launch(count, args)]) }
    }
}
