//! The ordinary driver calls, one method each.

use std::ffi::{CStr, OsStr, c_void};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use libloading::Library;

use crate::control::Sim;
use crate::raw::{AccessDesc, AllocationProp, Driver, IpcHandle};
use crate::types::{
    CaptureMode, CaptureStatus, Context, Error, Event, Graph, GraphExec, Handle, Result, Stream,
};

/// A loaded driver. It is never unloaded, and opening it does not call `cuInit`.
#[derive(Clone)]
pub struct Cuda {
    pub raw: Driver,
    sim: Option<Sim>,
    library: &'static Library,
}

/// Calls a driver function. With `=> out`, `out` names its one out-parameter, which is returned.
macro_rules! call {
    ($cuda:ident.$name:ident($($arg:expr),*)) => {{
        let function = $cuda.raw.$name;
        // SAFETY: host pointers among the arguments come from references that outlive the call.
        #[allow(clippy::macro_metavars_in_unsafe)]
        Error::check(unsafe { function($($arg),*) })
    }};
    ($cuda:ident.$name:ident($($arg:expr),*) => $out:ident) => {{
        let mut value = Default::default();
        let $out = &raw mut value;
        call!($cuda.$name($($arg),*)).map(|()| value)
    }};
}

impl Cuda {
    /// The driver that the dynamic linker finds, or that is already loaded.
    pub fn load() -> std::result::Result<Self, libloading::Error> {
        Self::open("libcuda.so.1")
    }

    /// The driver at a path. Whatever later asks for `libcuda.so.1`, the pool too, gets this one.
    pub fn open(path: impl AsRef<OsStr>) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: a CUDA driver's initializers are sound to run.
        let library = Box::leak(Box::new(unsafe { Library::new(path.as_ref()) }?));
        Ok(Self { raw: Driver::load(library)?, sim: Sim::load(library), library })
    }

    /// The stand-in's controls; `None` on a real driver.
    pub fn sim(&self) -> Option<&Sim> {
        self.sim.as_ref()
    }

    /// A function that [`raw`](Self::raw) lacks.
    ///
    /// # Safety
    /// `F` must be the function pointer type of that symbol.
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        unsafe { self.library.get(name).ok().map(|symbol| *symbol) }
    }

    pub fn init(&self) -> Result {
        call!(self.cuInit(0))
    }

    /// Initializes the driver, retains the device's primary context and makes it current.
    pub fn use_device(&self, device: i32) -> Result<Context> {
        self.init()?;
        let context = self.primary_retain(device)?;
        self.set_current(context).map(|()| context)
    }

    pub fn driver_version(&self) -> Result<i32> {
        call!(self.cuDriverGetVersion(out) => out)
    }

    pub fn error_name(&self, error: Error) -> String {
        match call!(self.cuGetErrorName(error.0, out) => out) {
            // SAFETY: on success the driver gives a static C string.
            Ok(name) => unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned(),
            Err(_) => error.to_string(),
        }
    }

    pub fn device_count(&self) -> Result<i32> {
        call!(self.cuDeviceGetCount(out) => out)
    }

    pub fn device_name(&self, device: i32) -> Result<String> {
        let mut name = [0u8; 256];
        call!(self.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn device_attribute(&self, device: i32, attribute: i32) -> Result<i32> {
        call!(self.cuDeviceGetAttribute(out, attribute, device) => out)
    }

    pub fn device_uuid(&self, device: i32) -> Result<[u8; 16]> {
        call!(self.cuDeviceGetUuid_v2(out, device) => out)
    }

    pub fn total_memory(&self, device: i32) -> Result<usize> {
        call!(self.cuDeviceTotalMem_v2(out, device) => out)
    }

    pub fn can_access_peer(&self, device: i32, peer: i32) -> Result<bool> {
        call!(self.cuDeviceCanAccessPeer(out, device, peer) => out).map(|can| can != 0)
    }

    pub fn primary_retain(&self, device: i32) -> Result<Context> {
        call!(self.cuDevicePrimaryCtxRetain(out, device) => out)
    }

    pub fn primary_release(&self, device: i32) -> Result {
        call!(self.cuDevicePrimaryCtxRelease_v2(device))
    }

    pub fn primary_reset(&self, device: i32) -> Result {
        call!(self.cuDevicePrimaryCtxReset_v2(device))
    }

    /// A context that is not the primary one. It is pushed, and so current.
    pub fn context_create(&self, device: i32) -> Result<Context> {
        call!(self.cuCtxCreate_v2(out, 0, device) => out)
    }

    pub fn context_destroy(&self, context: Context) -> Result {
        call!(self.cuCtxDestroy_v2(context))
    }

    pub fn current(&self) -> Result<Context> {
        call!(self.cuCtxGetCurrent(out) => out)
    }

    pub fn set_current(&self, context: Context) -> Result {
        call!(self.cuCtxSetCurrent(context))
    }

    pub fn push_current(&self, context: Context) -> Result {
        call!(self.cuCtxPushCurrent_v2(context))
    }

    pub fn pop_current(&self) -> Result<Context> {
        call!(self.cuCtxPopCurrent_v2(out) => out)
    }

    pub fn context_id(&self, context: Context) -> Result<u64> {
        call!(self.cuCtxGetId(context, out) => out)
    }

    /// Waits for the current context.
    pub fn synchronize(&self) -> Result {
        call!(self.cuCtxSynchronize())
    }

    pub fn enable_peer_access(&self, peer: Context) -> Result {
        call!(self.cuCtxEnablePeerAccess(peer, 0))
    }

    /// Free and total bytes of the current device.
    pub fn mem_info(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        call!(self.cuMemGetInfo_v2(&raw mut free, &raw mut total)).map(|()| (free, total))
    }

    pub fn mem_alloc(&self, size: usize) -> Result<u64> {
        call!(self.cuMemAlloc_v2(out, size) => out)
    }

    pub fn mem_alloc_managed(&self, size: usize) -> Result<u64> {
        call!(self.cuMemAllocManaged(out, size, 1) => out)
    }

    pub fn mem_free(&self, address: u64) -> Result {
        call!(self.cuMemFree_v2(address))
    }

    pub fn mem_alloc_async(&self, size: usize, stream: Stream) -> Result<u64> {
        call!(self.cuMemAllocAsync(out, size, stream) => out)
    }

    pub fn mem_free_async(&self, address: u64, stream: Stream) -> Result {
        call!(self.cuMemFreeAsync(address, stream))
    }

    /// Pinned host memory.
    pub fn host_alloc(&self, size: usize) -> Result<u64> {
        call!(self.cuMemHostAlloc(out, size, 0) => out).map(|address: *mut c_void| address as u64)
    }

    pub fn host_free(&self, address: u64) -> Result {
        call!(self.cuMemFreeHost(address as *mut c_void))
    }

    /// The base and size of the allocation or mapping around an address.
    pub fn address_range(&self, address: u64) -> Result<(u64, usize)> {
        let (mut base, mut size) = (0, 0);
        call!(self.cuMemGetAddressRange_v2(&raw mut base, &raw mut size, address))
            .map(|()| (base, size))
    }

    pub fn ipc_handle(&self, address: u64) -> Result<[u8; 64]> {
        let mut handle = [0; 64];
        call!(self.cuIpcGetMemHandle(&raw mut handle, address)).map(|()| handle)
    }

    pub fn ipc_open(&self, handle: [u8; 64]) -> Result<u64> {
        call!(self.cuIpcOpenMemHandle_v2(out, IpcHandle(handle), 1) => out)
    }

    pub fn ipc_close(&self, address: u64) -> Result {
        call!(self.cuIpcCloseMemHandle(address))
    }

    pub fn recommended_granularity(&self, device: i32) -> Result<usize> {
        call!(self.cuMemGetAllocationGranularity(out, &AllocationProp::device(device), 1) => out)
    }

    pub fn granularity(&self, device: i32) -> Result<usize> {
        call!(self.cuMemGetAllocationGranularity(out, &AllocationProp::device(device), 0) => out)
    }

    pub fn address_reserve(&self, size: usize) -> Result<u64> {
        call!(self.cuMemAddressReserve(out, size, 0, 0, 0) => out)
    }

    pub fn address_free(&self, address: u64, size: usize) -> Result {
        call!(self.cuMemAddressFree(address, size))
    }

    pub fn mem_create(&self, size: usize, device: i32) -> Result<Handle> {
        call!(self.cuMemCreate(out, size, &AllocationProp::device(device), 0) => out)
    }

    pub fn mem_create_with(&self, size: usize, properties: AllocationProp) -> Result<Handle> {
        call!(self.cuMemCreate(out, size, &properties, 0) => out)
    }

    pub fn mem_properties(&self, handle: Handle) -> Result<AllocationProp> {
        call!(self.cuMemGetAllocationPropertiesFromHandle(out, handle) => out)
    }

    /// The handle mapped at an address, which must be released once more.
    pub fn mem_retain(&self, address: u64) -> Result<Handle> {
        call!(self.cuMemRetainAllocationHandle(out, address) => out)
    }

    pub fn mem_export(&self, handle: Handle) -> Result<OwnedFd> {
        let descriptor = call!(self.cuMemExportToShareableHandle(out, handle, 1, 0) => out)?;
        // SAFETY: the driver made the descriptor for its caller.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    pub fn mem_import(&self, descriptor: impl AsFd) -> Result<Handle> {
        let number = descriptor.as_fd().as_raw_fd() as isize;
        call!(self.cuMemImportFromShareableHandle(out, number, 1) => out)
    }

    pub fn mem_release(&self, handle: Handle) -> Result {
        call!(self.cuMemRelease(handle))
    }

    pub fn mem_map(&self, address: u64, size: usize, handle: Handle) -> Result {
        call!(self.cuMemMap(address, size, 0, handle, 0))
    }

    pub fn mem_unmap(&self, address: u64, size: usize) -> Result {
        call!(self.cuMemUnmap(address, size))
    }

    /// Lets a device read and write whole mappings.
    pub fn mem_set_access(&self, address: u64, size: usize, device: i32) -> Result {
        let access = AccessDesc { location_kind: 1, location_id: device, flags: 3 };
        call!(self.cuMemSetAccess(address, size, &access, 1))
    }

    pub fn memset_async(&self, to: u64, value: u8, size: usize, stream: Stream) -> Result {
        call!(self.cuMemsetD8Async(to, value, size, stream))
    }

    pub fn memset32_async(&self, to: u64, value: u32, words: usize, stream: Stream) -> Result {
        call!(self.cuMemsetD32Async(to, value, words, stream))
    }

    /// A copy from device memory to device memory.
    pub fn copy_async(&self, to: u64, from: u64, size: usize, stream: Stream) -> Result {
        call!(self.cuMemcpyDtoDAsync_v2(to, from, size, stream))
    }

    /// A copy to memory from [`host_alloc`](Self::host_alloc).
    pub fn copy_to_pinned_async(&self, to: u64, from: u64, size: usize, stream: Stream) -> Result {
        call!(self.cuMemcpyDtoHAsync_v2(to as *mut c_void, from, size, stream))
    }

    /// A copy from memory from [`host_alloc`](Self::host_alloc).
    pub fn copy_from_pinned_async(
        &self,
        to: u64,
        from: u64,
        size: usize,
        stream: Stream,
    ) -> Result {
        call!(self.cuMemcpyHtoDAsync_v2(to, from as *const c_void, size, stream))
    }

    /// Copies to the device in the stream's order, and synchronizes the stream.
    pub fn upload(&self, to: u64, from: &[u8], stream: Stream) -> Result {
        call!(self.cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream))?;
        self.stream_synchronize(stream)
    }

    /// Copies from the device in the stream's order, and synchronizes the stream.
    pub fn download(&self, from: u64, size: usize, stream: Stream) -> Result<Vec<u8>> {
        let mut bytes = vec![0u8; size];
        call!(self.cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, size, stream))?;
        self.stream_synchronize(stream).map(|()| bytes)
    }

    /// A stream that does not order with the legacy stream.
    pub fn stream_create(&self) -> Result<Stream> {
        call!(self.cuStreamCreate(out, 1) => out)
    }

    /// A stream that does.
    pub fn stream_create_blocking(&self) -> Result<Stream> {
        call!(self.cuStreamCreate(out, 0) => out)
    }

    pub fn stream_destroy(&self, stream: Stream) -> Result {
        call!(self.cuStreamDestroy_v2(stream))
    }

    /// Whether all of the stream's work is complete.
    pub fn stream_query(&self, stream: Stream) -> Result<bool> {
        ready(call!(self.cuStreamQuery(stream)))
    }

    pub fn stream_synchronize(&self, stream: Stream) -> Result {
        call!(self.cuStreamSynchronize(stream))
    }

    pub fn stream_wait_event(&self, stream: Stream, event: Event) -> Result {
        call!(self.cuStreamWaitEvent(stream, event, 0))
    }

    /// Orders `stream`'s later work after `other`'s work so far. `other`'s context must be current.
    pub fn stream_wait_stream(&self, stream: Stream, other: Stream) -> Result {
        let event = self.event_create()?;
        let waited =
            self.event_record(event, other).and_then(|()| self.stream_wait_event(stream, event));
        waited.and(self.event_destroy(event))
    }

    pub fn stream_id(&self, stream: Stream) -> Result<u64> {
        call!(self.cuStreamGetId(stream, out) => out)
    }

    pub fn stream_context(&self, stream: Stream) -> Result<Context> {
        call!(self.cuStreamGetCtx(stream, out) => out)
    }

    /// Runs `function` on a driver thread, in the stream's order. The stream must not be capturing.
    pub fn launch_host_fn<F: FnOnce() + Send + 'static>(
        &self,
        stream: Stream,
        function: F,
    ) -> Result {
        extern "C" fn run<F: FnOnce()>(data: *mut c_void) {
            // SAFETY: `data` is the box leaked below, and the driver calls this once.
            unsafe { Box::from_raw(data.cast::<F>())() }
        }
        let data = Box::into_raw(Box::new(function)).cast();
        call!(self.cuLaunchHostFunc(stream, run::<F>, data))
    }

    /// An event without timing.
    pub fn event_create(&self) -> Result<Event> {
        call!(self.cuEventCreate(out, 2) => out)
    }

    /// An event that other processes can open.
    pub fn event_create_interprocess(&self) -> Result<Event> {
        call!(self.cuEventCreate(out, 2 | 4) => out)
    }

    pub fn event_ipc_handle(&self, event: Event) -> Result<[u8; 64]> {
        let mut handle = [0; 64];
        call!(self.cuIpcGetEventHandle(&raw mut handle, event)).map(|()| handle)
    }

    pub fn event_ipc_open(&self, handle: [u8; 64]) -> Result<Event> {
        call!(self.cuIpcOpenEventHandle(out, IpcHandle(handle)) => out)
    }

    pub fn event_destroy(&self, event: Event) -> Result {
        call!(self.cuEventDestroy_v2(event))
    }

    pub fn event_record(&self, event: Event, stream: Stream) -> Result {
        call!(self.cuEventRecord(event, stream))
    }

    /// Whether the event is complete.
    pub fn event_query(&self, event: Event) -> Result<bool> {
        ready(call!(self.cuEventQuery(event)))
    }

    pub fn event_synchronize(&self, event: Event) -> Result {
        call!(self.cuEventSynchronize(event))
    }

    pub fn begin_capture(&self, stream: Stream, mode: CaptureMode) -> Result {
        call!(self.cuStreamBeginCapture_v2(stream, mode as i32))
    }

    pub fn end_capture(&self, stream: Stream) -> Result<Graph> {
        call!(self.cuStreamEndCapture(stream, out) => out)
    }

    pub fn capture_status(&self, stream: Stream) -> Result<CaptureStatus> {
        Ok(match call!(self.cuStreamIsCapturing(stream, out) => out)? {
            0 => CaptureStatus::None,
            1 => CaptureStatus::Active,
            _ => CaptureStatus::Invalidated,
        })
    }

    /// Sets the calling thread's mode and returns the one it had.
    pub fn exchange_capture_mode(&self, mode: CaptureMode) -> Result<CaptureMode> {
        let mut mode = mode as i32;
        call!(self.cuThreadExchangeStreamCaptureMode(&raw mut mode))?;
        Ok(match mode {
            0 => CaptureMode::Global,
            1 => CaptureMode::ThreadLocal,
            _ => CaptureMode::Relaxed,
        })
    }

    pub fn graph_instantiate(&self, graph: Graph) -> Result<GraphExec> {
        call!(self.cuGraphInstantiateWithFlags(out, graph, 0) => out)
    }

    pub fn graph_clone(&self, graph: Graph) -> Result<Graph> {
        call!(self.cuGraphClone(out, graph) => out)
    }

    pub fn graph_launch(&self, exec: GraphExec, stream: Stream) -> Result {
        call!(self.cuGraphLaunch(exec, stream))
    }

    pub fn graph_destroy(&self, graph: Graph) -> Result {
        call!(self.cuGraphDestroy(graph))
    }

    pub fn graph_exec_destroy(&self, exec: GraphExec) -> Result {
        call!(self.cuGraphExecDestroy(exec))
    }
}

fn ready(result: Result) -> Result<bool> {
    match result {
        Err(Error::NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}
