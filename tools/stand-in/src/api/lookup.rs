//! Starting the driver, and looking up its version, errors and functions.

use std::ffi::{CString, c_char, c_void};
use std::sync::Once;

use super::arguments::{In, Out, valid};
use super::control::add_failures_from_environment;
use crate::entry::{faults, process};
use crate::error::{Code, Result, describe};
use crate::model::lock;

const VERSION: i32 = 13000;

driver_calls! {
    fn cuInit(flags: u32) {
        static READ: Once = Once::new();
        valid(flags == 0)?;
        // Failures in the environment start here, and may be meant for this very call.
        let mut result = Ok(());
        READ.call_once(|| {
            if add_failures_from_environment() {
                result = faults::apply("cuInit");
            }
        });
        result?;
        lock().add_primary_contexts();
        process::initialize()
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.put(VERSION)
    }

    fn cuGetErrorName(code: i32, name: Out<*const c_char>) {
        name.put(std::ptr::null())?;
        name.put(describe(code).ok_or(Code::INVALID_VALUE)?.0.as_ptr())
    }

    fn cuGetErrorString(code: i32, text: Out<*const c_char>) {
        text.put(std::ptr::null())?;
        text.put(describe(code).ok_or(Code::INVALID_VALUE)?.1.as_ptr())
    }

    fn cuGetProcAddress(name: In<c_char>, function: Out<*mut c_void>, version: i32, flags: u64) {
        let found = find(name.text()?, version, flags)?;
        function.put(found)?;
        if found.is_null() { Err(Code::NOT_FOUND) } else { Ok(()) }
    }

    fn cuGetProcAddress_v2(name: In<c_char>, function: Out<*mut c_void>, version: i32, flags: u64, status: Out<i32>) {
        let found = find(name.text()?, version, flags)?;
        status.offer(found.is_null().into());
        function.put(found)
    }
}

/// The CUDA version from which a name means the symbol with this suffix, where the signature changed.
fn introduced(name: &str, suffix: &str) -> i32 {
    match (name, suffix) {
        ("cuGetProcAddress", "_v2") => 12000,
        ("cuStreamGetCaptureInfo", "_v3") | ("cuGraphNodeGetDependencies", "_v2") => 12030,
        ("cuCtxCreate", "_v4") | ("cuStreamGetCtx", "_v2") => 12050,
        ("cuCtxSynchronize" | "cuCtxGetDevice", "_v2") => 13000,
        _ => 0,
    }
}

/// This library's own function of that name, or null.
fn find(name: &str, version: i32, flags: u64) -> Result<*mut c_void> {
    const PER_THREAD_DEFAULT_STREAM: u64 = 2;
    valid(version <= VERSION)?;
    let name = if name == "cuGraphInstantiate" && version >= 12000 {
        "cuGraphInstantiateWithFlags"
    } else {
        name
    };
    let forms: &[&str] =
        if flags == PER_THREAD_DEFAULT_STREAM { &["_ptsz", "_ptds", ""] } else { &[""] };
    let suffixes =
        ["_v4", "_v3", "_v2", ""].into_iter().filter(|suffix| introduced(name, suffix) <= version);
    let symbols =
        suffixes.flat_map(|suffix| forms.iter().map(move |form| format!("{name}{suffix}{form}")));
    let mut addresses = symbols
        .filter(|symbol| symbol.starts_with("cu"))
        .filter_map(|symbol| CString::new(symbol).ok())
        .map(|symbol| {
            // SAFETY: both are C strings. The soname finds this library, which is never unloaded.
            unsafe {
                libc::dlsym(
                    libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD),
                    symbol.as_ptr(),
                )
            }
        });
    Ok(addresses.find(|address| !address.is_null()).unwrap_or(std::ptr::null_mut()))
}
