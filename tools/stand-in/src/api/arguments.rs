//! Pointer arguments. Only a C caller can make one, and it vouches that it is null or valid.

use std::ffi::{CStr, c_char, c_void};

use crate::error::{Code, Result};

/// Where a result goes.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn put(&self, value: T) -> Result {
        self.put_at(0, value)
    }

    /// For a result that the caller may not want.
    pub fn offer(&self, value: T) {
        let _ = self.put(value);
    }

    /// `index` is within the length that the caller gave.
    pub fn put_at(&self, index: usize, value: T) -> Result {
        if self.0.is_null() {
            return Err(Code::INVALID_VALUE);
        }
        // SAFETY: the caller vouches for the pointer and its length.
        unsafe { self.0.add(index).write_unaligned(value) };
        Ok(())
    }

    /// For an argument that is read as well as written.
    pub fn get(&self) -> Result<T> {
        In(self.0).get()
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }
}

impl Out<c_void> {
    /// For a result whose type depends on another argument.
    pub fn of<T>(&self) -> Out<T> {
        Out(self.0.cast())
    }
}

/// One value, or an array.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn get(&self) -> Result<T> {
        self.at(0)
    }

    /// `index` is within the length that the caller gave.
    pub fn at(&self, index: usize) -> Result<T> {
        if self.0.is_null() {
            return Err(Code::INVALID_VALUE);
        }
        // SAFETY: the caller vouches for the pointer and its length.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }
}

impl In<c_void> {
    pub fn of<T>(&self) -> In<T> {
        In(self.0.cast())
    }
}

impl In<c_char> {
    pub fn text(&self) -> Result<&str> {
        self.get()?;
        // SAFETY: it is not null, and the caller vouches that it is a C string.
        unsafe { CStr::from_ptr(self.0) }.to_str().map_err(|_| Code::INVALID_VALUE)
    }
}

/// Fails with "invalid value" unless the condition holds.
pub fn valid(condition: bool) -> Result {
    if condition { Ok(()) } else { Err(Code::INVALID_VALUE) }
}
