//! What every driver call passes before it reaches the model. Nothing here takes the model's lock.

pub mod faults;
pub mod process;
pub mod thread;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::{Result, to_c};

/// One exported driver function.
pub struct Function {
    pub symbol: &'static str,
    pub calls: AtomicU64,
}

impl Function {
    pub fn name(&self) -> &'static str {
        base_name(self.symbol)
    }
}

/// A function's name without `_v2`, `_ptsz` and the like.
pub fn base_name(symbol: &str) -> &str {
    symbol.split_once('_').map_or(symbol, |(name, _)| name)
}

#[inline]
pub fn enter(function: &'static Function, body: impl FnOnce() -> Result) -> i32 {
    function.calls.fetch_add(1, Relaxed);
    thread::enter(function.symbol);
    if (!process::is_running() || faults::is_armed())
        && let Err(code) = admit(function)
    {
        return code.0;
    }
    to_c(body())
}

#[cold]
fn admit(function: &'static Function) -> Result {
    let name = function.name();
    // Another thread may have held any lock when the process forked.
    if !process::is_forked() {
        crate::settings::load();
        faults::apply(name)?;
    }
    match name {
        "cuGetErrorName" | "cuGetErrorString" => Ok(()),
        "cuInit" | "cuDriverGetVersion" | "cuGetProcAddress" => process::check_health(),
        _ => process::check(),
    }
}

/// Exports driver functions, and lists them in `FUNCTIONS`. A body gives a `Result`.
///
/// `fn a | b (..)` exports the same body as `b` too. `fn a / b (..)` exports `b` as the form for
/// per-thread default streams.
macro_rules! driver_calls {
    ($(
        $(#[$doc:meta])*
        fn $name:ident $(| $alias:ident)? $(/ $per_thread:ident)? ($($args:tt)*) $body:block
    )*) => {
        $(
            driver_calls!(@main $(#[$doc])* $name ($($args)*) $body);
            driver_calls!(@alias [$($alias)?] $name ($($args)*) false);
            driver_calls!(@alias [$($per_thread)?] $name ($($args)*) true);
        )*
        pub static FUNCTIONS: &[&$crate::entry::Function] = &[$(&$name::FUNCTION),*];
    };
    (@main $(#[$doc:meta])* $name:ident ($($arg:ident: $ty:ty),* $(,)?) $body:block) => {
        #[allow(non_snake_case)]
        mod $name {
            pub static FUNCTION: $crate::entry::Function = $crate::entry::Function {
                symbol: stringify!($name),
                calls: std::sync::atomic::AtomicU64::new(0),
            };
        }

        $(#[$doc])*
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $ty),*) -> i32 {
            $crate::entry::enter(&$name::FUNCTION, || $body)
        }
    };
    (@alias [] $($rest:tt)*) => {};
    (@alias [$alias:ident] $name:ident ($($arg:ident: $ty:ty),* $(,)?) $per_thread:literal) => {
        #[unsafe(no_mangle)]
        extern "C" fn $alias($($arg: $ty),*) -> i32 {
            $crate::entry::thread::with_null_stream($per_thread, || $name($($arg),*))
        }
    };
}
