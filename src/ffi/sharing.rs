//! The C functions for sharing blocks between processes. Each only forwards.
#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_int, c_void};

use super::boundary::status;
use super::structs;
use crate::abi::{pool_ipc_handle_t, pool_status};
use crate::api;
use crate::error::Error;

/// Names a live block to other processes of this user on this machine. Nothing is copied or moved.
///
/// An importer can read and write the whole of each page or slab that the block touches, and so
/// other blocks of its heap. A free of the block succeeds, and makes the handle stale; its bytes are
/// reused only after every import of it is closed, or its process has ended. Order between the
/// processes' work is yours to keep. The first export starts one thread and one socket.
///
/// NULL is accepted, and is imported as NULL. Fails with `POOL_ERROR_INVALID_POINTER` unless `ptr`
/// starts a live block, with `POOL_ERROR_NOT_SUPPORTED` for managed memory and for pages where the
/// driver exports none, and with `POOL_ERROR_SHARING` if there can be no socket or thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_export(ptr: *mut c_void, out: *mut pool_ipc_handle_t) -> pool_status {
    // SAFETY: the caller gives a writable handle.
    status(|| unsafe {
        structs::write(out, size_of::<pool_ipc_handle_t>(), || api::export(ptr as u64))
    })
}

/// Opens another process's block for `device` and its enabled peers.
///
/// `*out` gets its address here, and `*size` its size as it was asked for; `size` may be NULL. The
/// memory stays valid until `pool_close_import`, even if the exporter frees it or ends. It is no block
/// of this pool, and is in no statistic. A handle may be imported many times, each with its own close.
/// A slab or a fixed block goes by CUDA's own IPC, which promises nothing past the exporter's end or its
/// device's reset, and cannot open it in the exporter itself.
///
/// Fails with `POOL_ERROR_INVALID_ARGUMENT` for a handle that is cut or garbled, and with
/// `POOL_ERROR_SHARING` if it is stale, or if the exporter has ended, is another user's or leaves a
/// request unanswered for 10 seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_import(
    out: *mut *mut c_void,
    size: *mut usize,
    handle: *const pool_ipc_handle_t,
    device: c_int,
) -> pool_status {
    // SAFETY: the caller gives a writable pointer, NULL or a writable size, and NULL or a handle.
    status(|| unsafe {
        let set_size = |bytes: u64| size.as_mut().map(|size| *size = bytes as usize);
        set_size(0);
        structs::write(out, size_of::<*mut c_void>(), || {
            let handle =
                handle.as_ref().ok_or_else(|| Error::invalid_argument("the handle is NULL"))?;
            let (address, bytes) = api::import(handle, device)?;
            set_size(bytes);
            Ok(address as *mut c_void)
        })
    })
}

/// Ends one `pool_import`, once the work submitted to its device and the enabled peers has finished.
///
/// While the pool knows of an open capture it does not wait, and the exporter has its bytes back after
/// a later import, close or trim. The same holds if it fails in the driver: the import is closed all the
/// same. NULL is accepted. Fails with `POOL_ERROR_INVALID_POINTER` unless `ptr` is an open import.
#[unsafe(no_mangle)]
pub extern "C" fn pool_close_import(ptr: *mut c_void) -> pool_status {
    status(|| api::close_import(ptr as u64, api::Wait::Always))
}
