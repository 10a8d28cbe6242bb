//! Turns failures and panics into the thread's last status and message.
//!
//! It owns those two thread-local values. Invariant: no panic passes it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

use once_cell::race::OnceBox;

use crate::abi::*;
use crate::error::{Error, Result};

const MESSAGE_BYTES: usize = 1024;

// Neither has a destructor, so both work inside other thread-local destructors.
thread_local! {
    static STATUS: Cell<pool_status> = const { Cell::new(POOL_SUCCESS) };
    static MESSAGE: RefCell<[u8; MESSAGE_BYTES]> = const { RefCell::new([0; MESSAGE_BYTES]) };
}

/// Runs the body of an export. `None` means that it failed, and that the failure is kept.
#[inline(always)]
pub fn guard<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    // A panic poisons the locks it held, so no broken state is seen afterwards.
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => return Some(value),
        Ok(Err(error)) => keep(error),
        Err(panic) => keep(internal(panic)),
    }
    None
}

#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<()>) -> pool_status {
    guard(body).map_or_else(last_status, |()| POOL_SUCCESS)
}

pub fn last_status() -> pool_status {
    STATUS.get()
}

pub fn last_message() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}

#[cold]
fn keep(error: Error) {
    let text = error.to_string();
    let fitting = (0..=text.len().min(MESSAGE_BYTES - 1)).rfind(|&n| text.is_char_boundary(n));
    let length = fitting.unwrap_or(0);
    STATUS.set(error.status());
    MESSAGE.with_borrow_mut(|message| {
        message[..length].copy_from_slice(&text.as_bytes()[..length]);
        message[length] = 0;
    });
}

/// Later calls only meet a poisoned lock, so they repeat the first panic's message.
#[cold]
fn internal(panic: Box<dyn Any + Send>) -> Error {
    static FIRST: OnceBox<String> = OnceBox::new();
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
    if let Some(text) = text {
        FIRST.get_or_init(|| Box::new(text.to_owned()));
    }
    let text = text.or(FIRST.get().map(String::as_str)).unwrap_or("a panic on another thread");
    Error::new(POOL_ERROR_INTERNAL, format!("vmmpool met a bug of its own: {text}"))
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;
    use crate::sync::Lock;

    fn message() -> String {
        // SAFETY: the buffer is this thread's, and always holds a NUL.
        unsafe { CStr::from_ptr(last_message()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_keeps_its_message_and_refuses_further_use() {
        let lock = Lock::new(7);
        let panicking = || {
            let _held = lock.lock();
            panic!("broken invariant")
        };
        assert_eq!(status(panicking), POOL_ERROR_INTERNAL);
        assert_eq!(guard(|| Ok(*lock.lock())), None);
        assert!(message().contains("broken invariant"));
    }

    #[test]
    fn a_long_message_is_cut_between_characters_and_outlasts_a_success() {
        status(|| Err(Error::invalid_argument("é".repeat(MESSAGE_BYTES))));
        assert_eq!(status(|| Ok(())), POOL_SUCCESS);
        assert_eq!(message(), "é".repeat(MESSAGE_BYTES / 2 - 1));
        assert_eq!(last_status(), POOL_ERROR_INVALID_ARGUMENT);
    }
}
