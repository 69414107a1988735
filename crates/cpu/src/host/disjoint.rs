//! Lets several threads write to one slice, each in a part of its own.

use std::marker::PhantomData;

/// A slice whose parts are written by different tasks.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: items are reached only through unsafe code that keeps each with one thread.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    /// The address of `len` items, which are checked to be in bounds.
    pub fn address(&self, start: usize, len: usize) -> *mut T {
        assert!(start + len <= self.len);
        self.start.wrapping_add(start)
    }

    /// # Safety
    /// Nothing else may use these items while the result lives.
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: `address` checks the bounds, and the caller has the items to itself.
        unsafe { std::slice::from_raw_parts_mut(self.address(start, len), len) }
    }

    /// # Safety
    /// Nothing may write these items while the result lives.
    pub unsafe fn read(&self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: `address` checks the bounds, and the caller keeps writers away.
        unsafe { std::slice::from_raw_parts(self.address(start, len), len) }
    }
}
