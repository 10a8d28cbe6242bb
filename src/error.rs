//! A failure: the status that C sees, and a message for people.

use std::fmt;

use crate::abi::*;

pub type Result<T> = std::result::Result<T, Error>;

/// Boxed, so that a warm call's result fits in registers.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    status: pool_status,
    cause: Cause,
    message: String,
}

/// What callers inside the library tell apart, beyond the status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    Other,
    Driver(i32),
    HeapLimit,
}

impl Error {
    #[cold]
    pub(crate) fn new(status: pool_status, message: impl Into<String>) -> Self {
        Self(Box::new(Details { status, cause: Cause::Other, message: message.into() }))
    }

    #[cold]
    pub(crate) fn driver(code: i32, message: String) -> Self {
        Self(Box::new(Details { status: POOL_ERROR_DRIVER, cause: Cause::Driver(code), message }))
    }

    #[cold]
    pub(crate) fn invalid_argument(message: impl Into<String>) -> Self {
        Self::new(POOL_ERROR_INVALID_ARGUMENT, message)
    }

    #[cold]
    pub(crate) fn invalid_pointer(address: u64) -> Self {
        Self::new(
            POOL_ERROR_INVALID_POINTER,
            format!("{address:#x} is not a live block: it is foreign, interior or already freed"),
        )
    }

    #[cold]
    pub(crate) fn invalid_heap(handle: pool_heap_t) -> Self {
        Self::invalid_argument(format!(
            "{handle:#x} is not a heap: it was released, or never given by pool_heap_get"
        ))
    }

    #[cold]
    pub(crate) fn over_heap_limit(message: String) -> Self {
        Self(Box::new(Details {
            status: POOL_ERROR_OUT_OF_MEMORY,
            cause: Cause::HeapLimit,
            message,
        }))
    }

    /// Whether a heap's own limit refused the request, so that room on the device would not help.
    pub(crate) fn is_over_heap_limit(&self) -> bool {
        self.0.cause == Cause::HeapLimit
    }

    /// One of `POOL_ERROR_*`.
    pub fn status(&self) -> pool_status {
        self.0.status
    }

    /// Whether a driver call failed with this code.
    pub(crate) fn is(&self, driver_code: i32) -> bool {
        self.0.cause == Cause::Driver(driver_code)
    }

    pub(crate) fn is_any(&self, driver_codes: &[i32]) -> bool {
        driver_codes.iter().any(|&code| self.is(code))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}
