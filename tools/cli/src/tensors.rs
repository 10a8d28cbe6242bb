//! Calls the library as PyTorch's adapter does, so that a replayed tensor takes the path of a real
//! one. The types mirror `src/torch/types.rs`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudasim_api::Stream;
use libloading::Library;

type Status = i32;
type Observer = *const c_void;
pub type PoolId = [u64; 2];

/// `Route::OwnStream`.
const OWN_STREAM: u32 = 0;
const NO_OBSERVER: Observer = ptr::null();

#[repr(u32)]
#[derive(Clone, Copy)]
pub enum PoolEvent {
    Used = 0,
    NoSplit = 2,
    CaptureBegins = 5,
    CaptureEnded = 6,
    Released = 7,
}

#[repr(C)]
struct Host {
    native_allocate: extern "C" fn(usize, Stream, bool, &mut usize) -> bool,
    native_empty_cache: extern "C" fn() -> bool,
    native_usage: extern "C" fn(c_int, *mut c_void) -> bool,
    native_set_fraction: extern "C" fn(c_int, f64) -> bool,
    free_leftovers: extern "C" fn(*mut bool) -> bool,
    may_be_capturing: extern "C" fn(c_int) -> bool,
    own_stream_captures: extern "C" fn(c_int) -> bool,
    warn_not_freed: extern "C" fn(*const c_char),
}

static IS_CAPTURING: AtomicBool = AtomicBool::new(false);
static HAS_FAILED_TO_FREE: AtomicBool = AtomicBool::new(false);

/// A PyTorch whose own allocator holds nothing and serves nothing. The library passes its outputs
/// in zeroed.
fn host() -> Host {
    extern "C" fn native_allocate(_: usize, _: Stream, _: bool, _: &mut usize) -> bool {
        true
    }
    extern "C" fn native_empty_cache() -> bool {
        true
    }
    extern "C" fn native_usage(_: c_int, _: *mut c_void) -> bool {
        true
    }
    extern "C" fn native_set_fraction(_: c_int, _: f64) -> bool {
        true
    }
    extern "C" fn free_leftovers(_: *mut bool) -> bool {
        true
    }
    extern "C" fn is_capturing(_: c_int) -> bool {
        IS_CAPTURING.load(Relaxed)
    }
    extern "C" fn warn_not_freed(_: *const c_char) {
        HAS_FAILED_TO_FREE.store(true, Relaxed);
    }
    Host {
        native_allocate,
        native_empty_cache,
        native_usage,
        native_set_fraction,
        free_leftovers,
        may_be_capturing: is_capturing,
        own_stream_captures: is_capturing,
        warn_not_freed,
    }
}

/// The library's functions for tensors, on one device.
#[derive(Clone)]
pub struct Tensors {
    device: c_int,
    allocate: extern "C" fn(usize, c_int, Stream, u32, Observer) -> u64,
    allocate_in_pool: extern "C" fn(usize, c_int, Stream, u32, &PoolId, Observer) -> u64,
    free: extern "C" fn(u64, Observer) -> bool,
    record: extern "C" fn(u64, Stream, c_int, bool, &mut bool) -> Status,
    trim: extern "C" fn(c_int, Observer) -> Status,
    note_pool_event: extern "C" fn(c_int, &PoolId, PoolEvent) -> Status,
    heap_of_pool: extern "C" fn(c_int, &PoolId) -> u64,
    set_thread_heap: extern "C" fn(c_int, u64) -> Status,
    fence_before_capture: extern "C" fn(c_int) -> Status,
    /// The pools that the open capture has allocated in.
    capturing_pools: Vec<PoolId>,
}

impl Tensors {
    pub fn attach(library: &Library, device: c_int) -> Result<Self, libloading::Error> {
        // SAFETY: each type is that of its symbol in src/ffi, which is renamed when that changes.
        unsafe {
            library.get::<extern "C" fn(&Host)>("pool_private_torch_attach_host")?(&host());
            Ok(Self {
                device,
                allocate: *library.get("pool_private_torch_allocate_tensor")?,
                allocate_in_pool: *library.get("pool_private_torch_allocate_in_pool")?,
                free: *library.get("pool_private_torch_free_tensor")?,
                record: *library.get("pool_private_torch_record_tensor")?,
                trim: *library.get("pool_private_torch_trim")?,
                note_pool_event: *library.get("pool_private_torch_note_pool_event")?,
                heap_of_pool: *library.get("pool_private_torch_heap_of_pool")?,
                set_thread_heap: *library.get("pool_private_set_thread_heap")?,
                fence_before_capture: *library.get("pool_private_fence_before_capture")?,
                capturing_pools: Vec::new(),
            })
        }
    }

    /// In the heap with this handle, or for 0 the default one. 0 is a failure.
    pub fn allocate(&self, bytes: usize, stream: Stream, heap: u64) -> u64 {
        if (self.set_thread_heap)(self.device, heap) != 0 {
            return 0;
        }
        (self.allocate)(bytes, self.device, stream, OWN_STREAM, NO_OBSERVER)
    }

    /// 0 is a failure.
    pub fn allocate_in_pool(&mut self, bytes: usize, stream: Stream, pool: PoolId) -> u64 {
        if IS_CAPTURING.load(Relaxed) && !self.capturing_pools.contains(&pool) {
            self.capturing_pools.push(pool);
            if self.note(pool, PoolEvent::CaptureBegins) != 0 {
                return 0;
            }
        }
        (self.allocate_in_pool)(bytes, self.device, stream, OWN_STREAM, &pool, NO_OBSERVER)
    }

    /// Whether the free succeeded, or `None` if the block is no tensor.
    pub fn free(&self, address: u64) -> Option<bool> {
        (self.free)(address, NO_OBSERVER).then(|| !HAS_FAILED_TO_FREE.load(Relaxed))
    }

    /// `None` if the block is no tensor.
    pub fn record_stream(&self, address: u64, stream: Stream) -> Option<Status> {
        let mut is_tensor = false;
        let status = (self.record)(address, stream, self.device, true, &mut is_tensor);
        (is_tensor || status != 0).then_some(status)
    }

    pub fn empty_cache(&self) -> Status {
        (self.trim)(self.device, NO_OBSERVER)
    }

    pub fn note(&self, pool: PoolId, event: PoolEvent) -> Status {
        (self.note_pool_event)(self.device, &pool, event)
    }

    pub fn heap_of_pool(&self, pool: PoolId) -> u64 {
        (self.heap_of_pool)(self.device, &pool)
    }

    pub fn begin_capture(&self) -> Status {
        let status = (self.fence_before_capture)(self.device);
        IS_CAPTURING.store(true, Relaxed);
        status
    }

    pub fn end_capture(&mut self) -> Status {
        IS_CAPTURING.store(false, Relaxed);
        let pools = std::mem::take(&mut self.capturing_pools).into_iter();
        pools.map(|pool| self.note(pool, PoolEvent::CaptureEnded)).max().unwrap_or(0)
    }
}
