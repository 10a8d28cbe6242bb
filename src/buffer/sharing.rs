//! Another process's block as a cudarc slice.
//!
//! Invariant: each import is closed once, after cudarc has let go of its slice.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice,
    LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::process_pool::{check, sharing_functions};
use super::{driver_error, ordinal};
use crate::abi::pool_ipc_handle_t;
use crate::error::{Error, Result};

/// Names the live block that starts at an address to this user's other processes, as `pool_export` does.
pub fn export(address: CUdeviceptr) -> Result<[u8; 128]> {
    let block = address as *mut c_void;
    let mut handle = pool_ipc_handle_t { bytes: [0; 128] };
    // SAFETY: the handle is writable.
    check(unsafe { (sharing_functions()?.pool_export)(block, &mut handle) })?;
    Ok(handle.bytes)
}

/// The values of a buffer that another process has exported. A drop closes it.
///
/// cudarc takes it wherever it takes a [`Buffer`](super::Buffer).
#[derive(Debug)]
pub struct Import<T> {
    slice: ManuallyDrop<CudaSlice<T>>,
    /// It is dropped after the slice, and keeps the context alive for the close.
    open: Open,
}

#[derive(Debug)]
struct Open {
    address: CUdeviceptr,
    stream: Arc<CudaStream>,
}

impl Open {
    fn close(&mut self) -> Result<()> {
        let address = std::mem::take(&mut self.address) as *mut c_void;
        check((sharing_functions()?.pool_close_import)(address))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

impl<T: DeviceRepr> Import<T> {
    /// Opens the block that `handle` names for the stream's device, as `pool_import` does.
    ///
    /// # Safety
    /// What is read must be valid values of `T`. Nothing orders this buffer's uses with the exporter's
    /// or another importer's: none may write while another reads or writes.
    pub unsafe fn new(stream: &Arc<CudaStream>, handle: &[u8]) -> Result<Self> {
        let bytes = handle.try_into().map_err(|_| {
            Error::invalid_argument(format!("the handle has {} bytes, not 128", handle.len()))
        })?;
        // cudarc reports an earlier drop's failure here. Met below, it would be a panic.
        stream.context().bind_to_thread().map_err(driver_error)?;
        let (handle, device) = (pool_ipc_handle_t { bytes }, ordinal(stream.context().ordinal()));
        let (mut block, mut size) = (null_mut(), 0);
        // SAFETY: the pointers are to locals.
        check(unsafe {
            (sharing_functions()?.pool_import)(&mut block, &mut size, &handle, device)
        })?;
        let open = Open { address: block as CUdeviceptr, stream: stream.clone() };
        let len = size.checked_div(size_of::<T>()).unwrap_or(0);
        if len * size_of::<T>() != size || !block.cast::<T>().is_aligned() {
            return Err(Error::invalid_argument(format!(
                "the block's {size} bytes are not whole, aligned values of {}",
                std::any::type_name::<T>()
            )));
        }
        // SAFETY: the block has room for `len` values, and the slice is never dropped.
        let slice = ManuallyDrop::new(unsafe { open.stream.upgrade_device_ptr(open.address, len) });
        Ok(Self { slice, open })
    }
}

impl<T> Import<T> {
    /// A mutable view, which can be sliced and split.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_view_mut()
    }

    /// Waits for the device and ends the import, as `pool_close_import` does. A drop does the same,
    /// but cannot report a failure.
    pub fn close(mut self) -> Result<()> {
        self.open.close()
    }
}

impl<T> Drop for Import<T> {
    fn drop(&mut self) {
        // SAFETY: the slice is not used again.
        unsafe { ManuallyDrop::take(&mut self.slice) }.leak();
    }
}

impl<T> Deref for Import<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.slice
    }
}

impl<T> DeviceSlice<T> for Import<T> {
    fn len(&self) -> usize {
        self.slice.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.slice.stream()
    }
}

impl<T> DevicePtr<T> for Import<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.slice.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for Import<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.slice.device_ptr_mut(stream)
    }
}

// SAFETY: the slice's own implementation does the work.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Import<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b Import<T>) -> &mut Self {
        self.arg(&*buffer.slice)
    }
}

// SAFETY: the slice's own implementation does the work, and leaves the slice in its place.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut Import<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut Import<T>) -> &mut Self {
        self.arg(&mut *buffer.slice)
    }
}
