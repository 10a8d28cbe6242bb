//! The interface for Rust programs: a block as a cudarc slice, and the pool's controls.
//!
//! It calls only the C functions, of whichever copy of the pool the process uses. Invariant: safe
//! code cannot use a block after its free.

mod controls;
mod heap;
mod process_pool;
mod sharing;
mod sleep;

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice,
    DriverError, LaunchArgs, PushKernelArg, SyncOnDrop, ValidAsZeroBits,
};

use crate::abi::*;
use crate::error::{Error, Result};
pub use controls::*;
pub use heap::Heap;
use process_pool::{POOL, check};
pub use sharing::{Import, export};
pub use sleep::{SleepOptions, sleep, wake};

const DEFAULT_HEAP: pool_heap_t = 0;
const LEGACY_STREAM: pool_stream_t = 1 as pool_stream_t;
const PER_THREAD_STREAM: pool_stream_t = 2 as pool_stream_t;

/// A kind of memory, as `POOL_KIND_*` in C.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum Kind {
    /// Device memory on pages that the pool can map side by side while they are idle.
    #[default]
    Device = POOL_KIND_DEVICE,
    /// Managed memory.
    Managed = POOL_KIND_MANAGED,
    /// Ordinary `cuMemAlloc` memory, for IPC, NCCL and RDMA.
    Fixed = POOL_KIND_FIXED,
    /// One physical handle for each block, never moved, for NCCL, UCX and NIXL to register.
    Network = POOL_KIND_NETWORK,
}

/// A block of the pool that holds `len` values of `T`, and is freed in the order of its stream.
///
/// cudarc's copies and kernel launches take it where they take a [`CudaSlice`], and order its
/// uses between streams in the same way. It derefs to one, but never mutably: safe code could then
/// swap the slice out, and cudarc would free the block with CUDA's own allocator.
#[derive(Debug)]
pub struct Buffer<T> {
    slice: ManuallyDrop<CudaSlice<T>>,
    address: CUdeviceptr,
    /// A recorded stream must outlive the block.
    recorded: Vec<Arc<CudaStream>>,
}

impl<T: DeviceRepr> Buffer<T> {
    /// Allocates `len` zeros on `stream`.
    pub fn zeroed(stream: &Arc<CudaStream>, len: usize) -> Result<Self>
    where
        T: ValidAsZeroBits,
    {
        // SAFETY: `fill_with_zeros` writes every value.
        unsafe { Self::uninit(stream, len, Kind::Device) }?.fill_with_zeros(stream)
    }

    /// [`zeroed`](Self::zeroed) from a heap of the stream's device.
    pub fn zeroed_in(stream: &Arc<CudaStream>, len: usize, heap: &Heap) -> Result<Self>
    where
        T: ValidAsZeroBits,
    {
        // SAFETY: `fill_with_zeros` writes every value.
        unsafe { Self::uninit_in(stream, len, Kind::Device, heap) }?.fill_with_zeros(stream)
    }

    /// Allocates a copy of `values` on `stream`.
    pub fn from_slice(stream: &Arc<CudaStream>, values: &[T]) -> Result<Self> {
        // SAFETY: `fill_from` writes every value.
        unsafe { Self::uninit(stream, values.len(), Kind::Device) }?.fill_from(stream, values)
    }

    /// [`from_slice`](Self::from_slice) from a heap of the stream's device.
    pub fn from_slice_in(stream: &Arc<CudaStream>, values: &[T], heap: &Heap) -> Result<Self> {
        // SAFETY: `fill_from` writes every value.
        let buffer = unsafe { Self::uninit_in(stream, values.len(), Kind::Device, heap) }?;
        buffer.fill_from(stream, values)
    }

    /// Allocates room for `len` values on `stream`.
    ///
    /// # Safety
    /// The contents are undefined: write each value before reading it.
    pub unsafe fn uninit(stream: &Arc<CudaStream>, len: usize, kind: Kind) -> Result<Self> {
        Self::allocate(stream, len, kind, DEFAULT_HEAP)
    }

    /// [`uninit`](Self::uninit) from a heap of the stream's device.
    ///
    /// # Safety
    /// The contents are undefined: write each value before reading it.
    pub unsafe fn uninit_in(
        stream: &Arc<CudaStream>,
        len: usize,
        kind: Kind,
        heap: &Heap,
    ) -> Result<Self> {
        // The pool would take a default stream for the heap's device's, but cudarc would not.
        let device = stream.context().ordinal();
        if device != heap.device() {
            return Err(Error::invalid_argument(format!(
                "heap {:?} is on device {}, but the stream is on device {device}",
                heap.name(),
                heap.device()
            )));
        }
        Self::allocate(stream, len, kind, heap.handle())
    }

    fn fill_with_zeros(mut self, stream: &Arc<CudaStream>) -> Result<Self>
    where
        T: ValidAsZeroBits,
    {
        if self.num_bytes() > 0 {
            stream.memset_zeros(&mut self).map_err(driver_error)?;
        }
        Ok(self)
    }

    fn fill_from(mut self, stream: &Arc<CudaStream>, values: &[T]) -> Result<Self> {
        if self.num_bytes() > 0 {
            stream.memcpy_htod(values, &mut self).map_err(driver_error)?;
        }
        Ok(self)
    }

    /// The contents are undefined.
    fn allocate(
        stream: &Arc<CudaStream>,
        len: usize,
        kind: Kind,
        heap: pool_heap_t,
    ) -> Result<Self> {
        let context = stream.context();
        // cudarc reports an earlier drop's failure here. Met below, it would be a panic.
        context.bind_to_thread().map_err(driver_error)?;
        let options = pool_options_t {
            alignment: align_of::<T>() as u64,
            kind: kind as pool_kind_t,
            heap,
            ..Default::default()
        };
        let bytes = len.saturating_mul(size_of::<T>());
        let mut block = null_mut();
        // SAFETY: the pointers are to locals, and the stream is alive.
        check(unsafe {
            (POOL.pool_malloc_ex)(
                &mut block,
                bytes,
                handle(stream),
                &options,
                size_of_val(&options),
            )
        })?;
        let address = block as CUdeviceptr;
        // SAFETY: the block has room for `len` values, and the slice is never dropped.
        let mut slice = ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address, len) });
        // The block's last owner may still have work on this stream. Counting the allocation as a
        // write makes any other stream wait for that.
        drop(slice.device_ptr_mut(stream));
        Ok(Self { slice, address, recorded: Vec::new() })
    }
}

impl<T> Buffer<T> {
    /// A mutable view, which can be sliced and split.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_view_mut()
    }

    /// Keeps the block from reuse until `stream` has done all it was given before the drop.
    ///
    /// cudarc remembers only the latest read of a slice. Call this for a stream that may still be
    /// reading after another has begun to, or that uses the block behind cudarc's back.
    pub fn record_stream(&mut self, stream: &Arc<CudaStream>) -> Result<()> {
        stream.context().bind_to_thread().map_err(driver_error)?;
        // SAFETY: the stream is kept alive until the free.
        check(unsafe { (POOL.pool_record_stream)(self.block(), handle_for_any_thread(stream)) })?;
        if !self.recorded.iter().any(|known| Arc::ptr_eq(known, stream)) {
            self.recorded.push(stream.clone());
        }
        Ok(())
    }

    /// Names the buffer to this user's other processes, for [`Import::new`], as
    /// `pool_export` does. They can reach the whole of each page that it touches.
    pub fn export(&self) -> Result<[u8; 128]> {
        export(self.address)
    }

    /// Frees the block in the order of its stream, as a drop does. It does not wait.
    pub fn free(self) {}

    fn block(&self) -> *mut c_void {
        self.address as *mut c_void
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // The slice may hold the last reference to the stream, and so to the context.
        let stream = self.slice.stream().clone();
        // SAFETY: the slice is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        // This makes the stream wait for the uses on other streams.
        slice.leak();
        // SAFETY: the stream is alive.
        let status = unsafe { (POOL.pool_free)(self.block(), handle_for_any_thread(&stream)) };
        if status != POOL_SUCCESS {
            // The block is still live. A drop cannot report that, so try the free that needs no fence.
            (POOL.pool_free_sync)(self.block());
        }
    }
}

fn handle(stream: &CudaStream) -> pool_stream_t {
    stream.cu_stream().cast()
}

/// A buffer may be dropped on another thread than it was used on. The legacy stream is ordered
/// after the per-thread streams of all of them.
fn handle_for_any_thread(stream: &CudaStream) -> pool_stream_t {
    match handle(stream) {
        PER_THREAD_STREAM => LEGACY_STREAM,
        other => other,
    }
}

fn driver_error(error: DriverError) -> Error {
    Error::driver(error.0 as i32, format!("a call through cudarc failed: {error}"))
}

impl<T> Deref for Buffer<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.slice
    }
}

impl<T> DeviceSlice<T> for Buffer<T> {
    fn len(&self) -> usize {
        self.slice.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.slice.stream()
    }
}

impl<T> DevicePtr<T> for Buffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.slice.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for Buffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.slice.device_ptr_mut(stream)
    }
}

// SAFETY: the slice's own implementation does the work.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Buffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b Buffer<T>) -> &mut Self {
        self.arg(&*buffer.slice)
    }
}

// SAFETY: the slice's own implementation does the work, and leaves the slice in its place.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut Buffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut Buffer<T>) -> &mut Self {
        self.arg(&mut *buffer.slice)
    }
}

/// A device's number as cudarc has it. One too large for C is still no device.
fn ordinal(device: usize) -> c_int {
    device.try_into().unwrap_or(c_int::MAX)
}
