//! The driver's functions as C declares them. All exist from CUDA 12.0 on.

use std::ffi::{c_char, c_void};

use crate::types::{
    Context, Event, Graph, GraphExec, Handle, Kernel, MemPool, Module, Stream, UserObject,
};

pub type HostFn = extern "C" fn(*mut c_void);

/// `CUmemAllocationProp`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AllocationProp {
    pub kind: i32,
    pub handle_types: i32,
    pub location_kind: i32,
    pub location_id: i32,
    pub win32_metadata: usize,
    pub flags: [u8; 8],
}

impl AllocationProp {
    pub fn device(device: i32) -> Self {
        Self {
            kind: 1,
            handle_types: 0,
            location_kind: 1,
            location_id: device,
            win32_metadata: 0,
            flags: [0; 8],
        }
    }

    /// Asks that the handle can be exported as a file descriptor.
    pub fn exportable(self) -> Self {
        Self { handle_types: 1, ..self }
    }

    /// Sets `gpuDirectRDMACapable`.
    pub fn rdma_capable(mut self) -> Self {
        self.flags[1] = 1;
        self
    }
}

/// `CUipcMemHandle` and `CUipcEventHandle`, which are passed by value.
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct AccessDesc {
    pub location_kind: i32,
    pub location_id: i32,
    pub flags: i32,
}

function_table! {
    /// For what [`Cuda`](crate::Cuda) has no method for.
    pub struct Driver {
        fn cuInit(u32) -> i32;
        fn cuDriverGetVersion(*mut i32) -> i32;
        fn cuGetErrorName(i32, *mut *const c_char) -> i32;
        fn cuDeviceGetCount(*mut i32) -> i32;
        fn cuDeviceGetName(*mut c_char, i32, i32) -> i32;
        fn cuDeviceGetAttribute(*mut i32, i32, i32) -> i32;
        fn cuDeviceGetUuid_v2(*mut [u8; 16], i32) -> i32;
        fn cuDeviceTotalMem_v2(*mut usize, i32) -> i32;
        fn cuDeviceCanAccessPeer(*mut i32, i32, i32) -> i32;
        fn cuDevicePrimaryCtxRetain(*mut Context, i32) -> i32;
        fn cuDevicePrimaryCtxRelease_v2(i32) -> i32;
        fn cuDevicePrimaryCtxReset_v2(i32) -> i32;
        fn cuDevicePrimaryCtxGetState(i32, *mut u32, *mut i32) -> i32;
        fn cuCtxCreate_v2(*mut Context, u32, i32) -> i32;
        fn cuCtxDestroy_v2(Context) -> i32;
        fn cuCtxGetCurrent(*mut Context) -> i32;
        fn cuCtxSetCurrent(Context) -> i32;
        fn cuCtxPushCurrent_v2(Context) -> i32;
        fn cuCtxPopCurrent_v2(*mut Context) -> i32;
        fn cuCtxGetDevice(*mut i32) -> i32;
        fn cuCtxGetId(Context, *mut u64) -> i32;
        fn cuCtxSynchronize() -> i32;
        fn cuCtxEnablePeerAccess(Context, u32) -> i32;
        fn cuMemGetInfo_v2(*mut usize, *mut usize) -> i32;
        fn cuMemAlloc_v2(*mut u64, usize) -> i32;
        fn cuMemAllocManaged(*mut u64, usize, u32) -> i32;
        fn cuMemFree_v2(u64) -> i32;
        fn cuMemAllocAsync(*mut u64, usize, Stream) -> i32;
        fn cuMemFreeAsync(u64, Stream) -> i32;
        fn cuDeviceGetDefaultMemPool(*mut MemPool, i32) -> i32;
        fn cuMemPoolSetAttribute(MemPool, i32, *mut c_void) -> i32;
        fn cuMemPoolGetAttribute(MemPool, i32, *mut c_void) -> i32;
        fn cuMemPoolTrimTo(MemPool, usize) -> i32;
        fn cuMemAllocHost_v2(*mut *mut c_void, usize) -> i32;
        fn cuMemHostAlloc(*mut *mut c_void, usize, u32) -> i32;
        fn cuMemFreeHost(*mut c_void) -> i32;
        fn cuMemGetAddressRange_v2(*mut u64, *mut usize, u64) -> i32;
        fn cuPointerGetAttribute(*mut c_void, i32, u64) -> i32;
        fn cuIpcGetMemHandle(*mut [u8; 64], u64) -> i32;
        fn cuIpcOpenMemHandle_v2(*mut u64, IpcHandle, u32) -> i32;
        fn cuIpcCloseMemHandle(u64) -> i32;
        fn cuIpcGetEventHandle(*mut [u8; 64], Event) -> i32;
        fn cuIpcOpenEventHandle(*mut Event, IpcHandle) -> i32;
        fn cuMemGetAllocationGranularity(*mut usize, *const AllocationProp, i32) -> i32;
        fn cuMemAddressReserve(*mut u64, usize, usize, u64, u64) -> i32;
        fn cuMemAddressFree(u64, usize) -> i32;
        fn cuMemCreate(*mut Handle, usize, *const AllocationProp, u64) -> i32;
        fn cuMemRelease(Handle) -> i32;
        fn cuMemRetainAllocationHandle(*mut Handle, u64) -> i32;
        fn cuMemGetAllocationPropertiesFromHandle(*mut AllocationProp, Handle) -> i32;
        fn cuMemExportToShareableHandle(*mut i32, Handle, i32, u64) -> i32;
        fn cuMemImportFromShareableHandle(*mut Handle, isize, i32) -> i32;
        fn cuMemMap(u64, usize, usize, Handle, u64) -> i32;
        fn cuMemUnmap(u64, usize) -> i32;
        fn cuMemSetAccess(u64, usize, *const AccessDesc, usize) -> i32;
        fn cuMemsetD8Async(u64, u8, usize, Stream) -> i32;
        fn cuMemsetD32Async(u64, u32, usize, Stream) -> i32;
        fn cuMemcpyAsync(u64, u64, usize, Stream) -> i32;
        fn cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Stream) -> i32;
        fn cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Stream) -> i32;
        fn cuMemcpyDtoDAsync_v2(u64, u64, usize, Stream) -> i32;
        fn cuStreamCreate(*mut Stream, u32) -> i32;
        fn cuStreamCreateWithPriority(*mut Stream, u32, i32) -> i32;
        fn cuStreamDestroy_v2(Stream) -> i32;
        fn cuStreamQuery(Stream) -> i32;
        fn cuStreamSynchronize(Stream) -> i32;
        fn cuStreamWaitEvent(Stream, Event, u32) -> i32;
        fn cuStreamGetId(Stream, *mut u64) -> i32;
        fn cuStreamGetCtx(Stream, *mut Context) -> i32;
        fn cuLaunchHostFunc(Stream, HostFn, *mut c_void) -> i32;
        fn cuEventCreate(*mut Event, u32) -> i32;
        fn cuEventDestroy_v2(Event) -> i32;
        fn cuEventRecord(Event, Stream) -> i32;
        fn cuEventQuery(Event) -> i32;
        fn cuEventSynchronize(Event) -> i32;
        fn cuStreamBeginCapture_v2(Stream, i32) -> i32;
        fn cuStreamEndCapture(Stream, *mut Graph) -> i32;
        fn cuStreamIsCapturing(Stream, *mut i32) -> i32;
        fn cuStreamGetCaptureInfo_v2(Stream, *mut i32, *mut u64, *mut Graph, *mut *const c_void, *mut usize) -> i32;
        fn cuThreadExchangeStreamCaptureMode(*mut i32) -> i32;
        fn cuGraphInstantiateWithFlags(*mut GraphExec, Graph, u64) -> i32;
        fn cuGraphClone(*mut Graph, Graph) -> i32;
        fn cuGraphLaunch(GraphExec, Stream) -> i32;
        fn cuGraphDestroy(Graph) -> i32;
        fn cuGraphExecDestroy(GraphExec) -> i32;
        fn cuUserObjectCreate(*mut UserObject, *mut c_void, HostFn, u32, u32) -> i32;
        fn cuUserObjectRelease(UserObject, u32) -> i32;
        fn cuGraphRetainUserObject(Graph, UserObject, u32, u32) -> i32;
        fn cuModuleLoadData(*mut Module, *const c_void) -> i32;
        fn cuModuleGetFunction(*mut Kernel, Module, *const c_char) -> i32;
        fn cuLaunchKernel(Kernel, u32, u32, u32, u32, u32, u32, u32, Stream, *mut *mut c_void, *mut *mut c_void) -> i32;
    }
}
