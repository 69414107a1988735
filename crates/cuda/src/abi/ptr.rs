//! Device addresses.

use std::marker::PhantomData;

/// A device address. The host only does arithmetic on it. The default is null.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ptr<T>(pub u64, PhantomData<T>);

impl<T> Ptr<T> {
    pub fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    pub fn is_null(&self) -> bool {
        self.0 == 0
    }

    pub fn at(&self, index: usize) -> Self {
        Self::new(self.0 + (index * size_of::<T>()) as u64)
    }

    /// The word at this offset in the value.
    pub fn word(&self, offset: usize) -> Ptr<u32> {
        Ptr::new(self.0 + offset as u64)
    }
}
