//! The driver's functions, all resolved at start-up.
//!
//! cudarc gives the types but does not make the calls. Its results are closed enums, in which a
//! code from a newer driver is undefined behaviour; and its loader prefers `libcuda.so`, which is
//! often a toolkit's stub.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUgraph, CUmemAccessDesc, CUmemAllocationProp,
    CUmemGenericAllocationHandle as CUhandle, CUstream, CUuserObject,
};
use once_cell::sync::OnceCell;

use super::code;
use crate::abi::{POOL_ERROR_NO_DEVICE, POOL_ERROR_NO_DRIVER};
use crate::error::{Error, Result};

/// A `CUgraphNode`.
pub type Node = usize;

/// A `CUipcMemHandle`, which names a plain allocation to another process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LegacyHandle(pub [u64; 8]);

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)* $(? $later:ident($($given:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)*
            $(pub $later: Option<unsafe extern "C" fn($($given),*) -> c_int>,)*
        }

        fn resolve(library: *mut c_void) -> Result<Table> {
            Ok(Table {
                $($name: {
                    let address = symbol(library, concat!(stringify!($name), "\0"))?;
                    type Function = unsafe extern "C" fn($($argument),*) -> c_int;
                    // SAFETY: this is the function's signature in the driver's header.
                    unsafe { std::mem::transmute::<*mut c_void, Function>(address) }
                },)*
                $($later: symbol(library, concat!(stringify!($later), "\0")).ok().map(|address| {
                    type Function = unsafe extern "C" fn($($given),*) -> c_int;
                    // SAFETY: as above.
                    unsafe { std::mem::transmute::<*mut c_void, Function>(address) }
                }),)*
            })
        }
    };
}

functions! {
    cuStreamGetId(CUstream, *mut u64);
    cuInit(c_uint);
    cuGetErrorName(c_int, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxGetId(CUcontext, *mut u64);
    cuCtxSynchronize();
    cuCtxEnablePeerAccess(CUcontext, c_uint);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, c_uint);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemCreate(*mut CUhandle, usize, *const CUmemAllocationProp, u64);
    cuMemRelease(CUhandle);
    cuMemMap(CUdeviceptr, usize, usize, CUhandle, u64);
    cuMemUnmap(CUdeviceptr, usize);
    cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemAllocManaged(*mut CUdeviceptr, usize, c_uint);
    cuMemFree_v2(CUdeviceptr);
    cuPointerGetAttribute(*mut u64, c_uint, CUdeviceptr);
    cuMemExportToShareableHandle(*mut c_int, CUhandle, c_uint, u64);
    cuMemImportFromShareableHandle(*mut CUhandle, *mut c_void, c_uint);
    cuIpcGetMemHandle(*mut LegacyHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, LegacyHandle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuStreamSynchronize(CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuEventDestroy_v2(CUevent);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuStreamGetCaptureInfo_v2(CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut *const Node, *mut usize);
    cuGraphNodeGetDependencies(Node, *mut Node, *mut usize);
    cuStreamCreate(*mut CUstream, c_uint);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuUserObjectCreate(*mut CUuserObject, *mut c_void, extern "C" fn(*mut c_void), c_uint, c_uint);
    cuUserObjectRelease(CUuserObject, c_uint);
    cuGraphRetainUserObject(CUgraph, CUuserObject, c_uint, c_uint);
    // From CUDA 12.5.
    ? cuCtxRecordEvent(CUcontext, CUevent);
    // CUDA 12.3 gave edges data, and the older forms of these fail on an edge that has any.
    ? cuStreamGetCaptureInfo_v3(CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut *const Node, *mut *const u64, *mut usize);
    ? cuGraphNodeGetDependencies_v2(Node, *mut Node, *mut u64, *mut usize);
}

static TABLE: OnceCell<Table> = OnceCell::new();

#[inline]
pub fn table() -> &'static Table {
    TABLE.get().expect("the driver is started before it is called")
}

/// Calls a driver function, and names it in the error. Needs an `unsafe` block around it.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::driver::table::checked(stringify!($name), ($crate::driver::table::table().$name)($($argument),*))
    };
}
pub(super) use call;

#[inline(always)]
pub fn checked(function: &str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(function, code)) }
}

#[cold]
pub fn failure(function: &str, code: c_int) -> Error {
    let mut name = std::ptr::null();
    // SAFETY: the driver writes a pointer to static text, or NULL.
    let name = unsafe {
        (table().cuGetErrorName)(code, &mut name);
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    let function = function.trim_end_matches("_v2");
    Error::driver(code, format!("{function} failed with {} ({code})", name.to_string_lossy()))
}

fn no_driver(why: impl std::fmt::Display) -> Error {
    Error::new(POOL_ERROR_NO_DRIVER, format!("no CUDA driver: {why}"))
}

fn symbol(library: *mut c_void, name: &str) -> Result<*mut c_void> {
    // SAFETY: the library is open, and the name ends in a NUL.
    let address = unsafe { libc::dlsym(library, name.as_ptr().cast()) };
    if address.is_null() {
        let name = name.trim_end_matches('\0');
        return Err(no_driver(format!("libcuda.so.1 lacks {name}; CUDA 12.0 or later is needed")));
    }
    Ok(address)
}

fn load() -> Result<Table> {
    // SAFETY: loading the driver runs only its own initializers. It is never closed.
    let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW) };
    if library.is_null() {
        // SAFETY: a failed dlopen leaves a message for this thread.
        return Err(no_driver(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy()));
    }
    resolve(library)
}

/// Loads and initializes the driver, and gives the number of devices: at least one.
pub fn start() -> Result<i32> {
    TABLE.get_or_try_init(load)?;
    let mut count = 0;
    // SAFETY: `count` is a valid out-parameter.
    let started = unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) };
    match started {
        Ok(()) if count > 0 => Ok(count),
        Err(error) if error.is(code::STUB_LIBRARY) => {
            Err(no_driver("the libcuda.so.1 that was found is a toolkit's stub"))
        }
        Err(error) if !error.is(code::NO_DEVICE) => Err(error),
        _ => Err(Error::new(
            POOL_ERROR_NO_DEVICE,
            "no CUDA device: the driver is loaded but sees none (is CUDA_VISIBLE_DEVICES set?)",
        )),
    }
}
