//! Finds the process's one pool.
//!
//! A program that depends on the crate has a copy of the pool built in, and may have
//! `libvmmpool.so.1` as well. Two pools would not see each other's idle memory, limit or blocks, so
//! the Rust interface calls whichever copy the rest of the process does.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr::NonNull;
use std::sync::LazyLock;

use crate::abi::*;
use crate::error::{Error, Result};
use crate::ffi::{exports, sharing, sleep};

macro_rules! functions {
    ($table:ident { $($functions:tt)* }) => { functions!($table in exports { $($functions)* }); };
    ($table:ident in $module:ident { $($name:ident: $signature:ty,)* }) => {
        pub struct $table {
            $(pub $name: $signature,)*
        }

        impl $table {
            const BUILT_IN: Self = Self { $($name: $module::$name,)* };

            fn of(library: NonNull<c_void>) -> Option<Self> {
                Some(Self {
                    $($name: {
                        let name = concat!(stringify!($name), "\0").as_ptr().cast();
                        // SAFETY: the library is open, and its soname fixes each signature, which
                        // `BUILT_IN` holds to the exports.
                        unsafe {
                            let address = libc::dlsym(library.as_ptr(), name);
                            transmute::<*mut c_void, Option<$signature>>(address)?
                        }
                    },)*
                })
            }
        }
    };
}

functions!(Functions {
    pool_malloc_ex: unsafe extern "C" fn(
        *mut *mut c_void, usize, pool_stream_t, *const pool_options_t, usize
    ) -> pool_status,
    pool_free: unsafe extern "C" fn(*mut c_void, pool_stream_t) -> pool_status,
    pool_free_sync: extern "C" fn(*mut c_void) -> pool_status,
    pool_record_stream: unsafe extern "C" fn(*mut c_void, pool_stream_t) -> pool_status,
    pool_stats: unsafe extern "C" fn(c_int, *mut pool_stats_t, usize) -> pool_status,
    pool_trim: extern "C" fn(c_int, usize) -> pool_status,
    pool_set_limit: extern "C" fn(c_int, usize) -> pool_status,
    pool_enable_peer: extern "C" fn(c_int, c_int) -> pool_status,
    pool_reset_peaks: extern "C" fn(c_int) -> pool_status,
    pool_snapshot: unsafe extern "C" fn(c_int, *mut c_char, usize, *mut usize) -> pool_status,
    pool_query: unsafe extern "C" fn(*const c_void, *mut pool_block_info_t, usize) -> pool_status,
    pool_register_stream: unsafe extern "C" fn(pool_stream_t) -> pool_status,
    pool_unregister_stream: unsafe extern "C" fn(pool_stream_t) -> pool_status,
    pool_set_oom_callback: unsafe extern "C" fn(pool_oom_callback_t, *mut c_void) -> pool_status,
    pool_version: extern "C" fn() -> *const c_char,
    pool_last_error: extern "C" fn() -> *const c_char,
});

functions!(SharingFunctions in sharing {
    pool_export: unsafe extern "C" fn(*mut c_void, *mut pool_ipc_handle_t) -> pool_status,
    pool_import: unsafe extern "C" fn(
        *mut *mut c_void, *mut usize, *const pool_ipc_handle_t, c_int
    ) -> pool_status,
    pool_close_import: extern "C" fn(*mut c_void) -> pool_status,
});

// A table of their own, since an older `libvmmpool.so.1` lacks them and must still be the pool.
functions!(HeapFunctions {
    pool_heap_get: unsafe extern "C" fn(c_int, *const c_char, *mut pool_heap_t) -> pool_status,
    pool_heap_stats: unsafe extern "C" fn(pool_heap_t, *mut pool_stats_t, usize) -> pool_status,
    pool_heap_set_limit: extern "C" fn(pool_heap_t, usize) -> pool_status,
    pool_heap_release: extern "C" fn(pool_heap_t) -> pool_status,
});

functions!(GraphHeapFunctions {
    pool_graph_heap_create: unsafe extern "C" fn(c_int, *mut pool_heap_t) -> pool_status,
});

functions!(SleepFunctions in sleep {
    pool_heap_sleep: extern "C" fn(pool_heap_t, u32) -> pool_status,
    pool_heap_wake: extern "C" fn(pool_heap_t) -> pool_status,
    pool_sleep: extern "C" fn(c_int, u32) -> pool_status,
    pool_wake: extern "C" fn(c_int) -> pool_status,
});

/// The functions of one copy of the pool.
struct Tables {
    pool: Functions,
    sharing: Option<SharingFunctions>,
    heaps: Option<HeapFunctions>,
    sleep: Option<SleepFunctions>,
    graph_heaps: Option<GraphHeapFunctions>,
}

impl Tables {
    const BUILT_IN: Self = Self {
        pool: Functions::BUILT_IN,
        sharing: Some(SharingFunctions::BUILT_IN),
        heaps: Some(HeapFunctions::BUILT_IN),
        sleep: Some(SleepFunctions::BUILT_IN),
        graph_heaps: Some(GraphHeapFunctions::BUILT_IN),
    };

    fn of(library: NonNull<c_void>) -> Option<Self> {
        Some(Self {
            pool: Functions::of(library)?,
            sharing: SharingFunctions::of(library),
            heaps: HeapFunctions::of(library),
            sleep: SleepFunctions::of(library),
            graph_heaps: GraphHeapFunctions::of(library),
        })
    }
}

static TABLES: LazyLock<Tables> = LazyLock::new(|| {
    if built_in_is_exported() {
        return Tables::BUILT_IN;
    }
    // A copy on the loader's path is taken even if it is not loaded yet: a plug-in may bring it.
    // SAFETY: loading the pool starts nothing, and the handle is never closed.
    let library = unsafe { libc::dlopen(c"libvmmpool.so.1".as_ptr(), libc::RTLD_NOW) };
    NonNull::new(library).and_then(Tables::of).unwrap_or(Tables::BUILT_IN)
});

pub static POOL: LazyLock<&Functions> = LazyLock::new(|| &TABLES.pool);

pub fn sharing_functions() -> Result<&'static SharingFunctions> {
    TABLES.sharing.as_ref().ok_or_else(|| too_old_for("sharing"))
}

pub fn heap_functions() -> Result<&'static HeapFunctions> {
    TABLES.heaps.as_ref().ok_or_else(|| too_old_for("heaps"))
}

pub fn sleep_functions() -> Result<&'static SleepFunctions> {
    TABLES.sleep.as_ref().ok_or_else(|| too_old_for("sleep"))
}

pub fn graph_heap_functions() -> Result<&'static GraphHeapFunctions> {
    TABLES.graph_heaps.as_ref().ok_or_else(|| too_old_for("graph heaps"))
}

fn too_old_for(feature: &str) -> Error {
    let message = format!("this process's libvmmpool.so.1 is too old to have {feature}: update it");
    Error::new(POOL_ERROR_NOT_SUPPORTED, message)
}

/// The linker exports the built-in functions that a shared library on its command line names.
/// That library's calls then land here, though `libvmmpool.so.1` is loaded too.
fn built_in_is_exported() -> bool {
    let ours = object_of((&raw const POOL).cast());
    [c"pool_malloc", c"pool_malloc_ex", c"pool_malloc_sync"].iter().any(|name| {
        // SAFETY: the name is a C string.
        object_of(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }) == ours
    })
}

/// Where the executable or library that holds `address` is loaded.
fn object_of(address: *const c_void) -> Option<*mut c_void> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `dladdr` takes any address, and fills `info` when it succeeds.
    unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase) }
}

/// Turns the status of this thread's last call into a result.
pub fn check(status: pool_status) -> Result<()> {
    if status == POOL_SUCCESS {
        return Ok(());
    }
    // SAFETY: the message is a C string that lasts until this thread's next failure.
    let message = unsafe { CStr::from_ptr((POOL.pool_last_error)()) };
    Err(Error::new(status, message.to_string_lossy()))
}
