//! Result codes, and stopping the program.

use std::ffi::CStr;
use std::fmt::Arguments;
use std::io::Write;

use crate::settings;

/// A `CUresult` other than success.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Code(pub i32);

pub type Result<T = ()> = std::result::Result<T, Code>;

pub fn to_c(result: Result) -> i32 {
    result.err().map_or(0, |code| code.0)
}

macro_rules! codes {
    ($($name:ident = $value:literal, $text:literal;)*) => {
        #[allow(dead_code, reason = "some are only ever injected")]
        impl Code {
            $(pub const $name: Self = Self($value);)*
        }

        /// A code's name and description.
        pub fn describe(code: i32) -> Option<(&'static CStr, &'static CStr)> {
            let name = |text: &'static str| CStr::from_bytes_with_nul(text.as_bytes()).ok();
            match code {
                0 => Some((c"CUDA_SUCCESS", c"no error")),
                $($value => Some((name(concat!("CUDA_ERROR_", stringify!($name), "\0"))?, $text)),)*
                _ => None,
            }
        }
    };
}

codes! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"initialization error";
    DEINITIALIZED = 4, c"driver shutting down";
    STUB_LIBRARY = 34, c"the driver is a stub library";
    NO_DEVICE = 100, c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_CONTEXT = 201, c"invalid device context";
    ECC_UNCORRECTABLE = 214, c"uncorrectable ECC error";
    PEER_ACCESS_UNSUPPORTED = 217, c"these devices cannot reach each other";
    OPERATING_SYSTEM = 304, c"an operating system call failed";
    INVALID_HANDLE = 400, c"invalid resource handle";
    ILLEGAL_STATE = 401, c"the operation cannot be performed in the present state";
    NOT_FOUND = 500, c"named symbol not found";
    NOT_READY = 600, c"device not ready";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is already enabled";
    PEER_ACCESS_NOT_ENABLED = 705, c"peer access has not been enabled";
    CONTEXT_IS_DESTROYED = 709, c"context is destroyed";
    ASSERT = 710, c"device-side assert triggered";
    LAUNCH_FAILED = 719, c"unspecified launch failure";
    NOT_PERMITTED = 800, c"operation not permitted";
    NOT_SUPPORTED = 801, c"operation not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, c"operation not permitted when stream is capturing";
    STREAM_CAPTURE_INVALIDATED = 901, c"operation failed due to a previous error during capture";
    STREAM_CAPTURE_MERGE = 902, c"operation would merge two captures";
    STREAM_CAPTURE_UNMATCHED = 903, c"the capture was not begun on this stream";
    STREAM_CAPTURE_UNJOINED = 904, c"capturing stream has unjoined work";
    STREAM_CAPTURE_ISOLATION = 905, c"a capture cannot depend on uncaptured work";
    STREAM_CAPTURE_IMPLICIT = 906, c"the legacy stream would depend on a capturing stream";
    CAPTURED_EVENT = 907, c"the event was last recorded in a capture";
    STREAM_CAPTURE_WRONG_THREAD = 908, c"the capture was begun on another thread";
    UNKNOWN = 999, c"unknown error";
}

#[cold]
pub fn stop_with(message: Arguments) -> ! {
    // One write, so that the line stays whole among threads. Nothing can be done if it fails.
    let _ = std::io::stderr().write_all(format!("cudasim: {message}\n").as_bytes());
    std::process::abort()
}

#[cold]
pub fn broken_with(code: Code, message: Arguments) -> Code {
    if settings::STRICT.is_on() {
        stop_with(format_args!("{}: {message}", crate::entry::thread::function()));
    }
    code
}

/// Ends the program with a message.
macro_rules! stop {
    ($($message:tt)*) => { $crate::error::stop_with(format_args!($($message)*)) };
}

/// A broken rule: stops the program or, with `strict` off, gives the code to return.
macro_rules! broken {
    ($code:ident, $($message:tt)*) => {
        $crate::error::broken_with($crate::error::Code::$code, format_args!($($message)*))
    };
}

/// Returns from the function with a broken rule unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(broken!(INVALID_VALUE, $($message)*));
        }
    };
}
