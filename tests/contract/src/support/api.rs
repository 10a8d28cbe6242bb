//! `include/vmmpool.h` as a foreign caller would bind it, so a changed number or layout shows.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;

use cudasim_api::Stream;
use libloading::Library;

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub i32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const OUT_OF_MEMORY: Self = Self(1);
    pub const INVALID_POINTER: Self = Self(2);
    pub const INVALID_ARGUMENT: Self = Self(3);
    pub const NO_DEVICE: Self = Self(4);
    pub const DRIVER: Self = Self(5);
    pub const INVALID_SETTING: Self = Self(7);
    pub const INVALID_CONTEXT: Self = Self(8);
    pub const NOT_SUPPORTED: Self = Self(9);
    pub const FORKED: Self = Self(10);
    pub const SHARING: Self = Self(12);
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device = 0,
    Managed = 1,
    Fixed = 2,
    Network = 3,
}

/// `pool_ipc_handle_t`.
pub type Handle = [u8; 128];

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub alignment: u64,
    pub tag: u64,
    pub kind: u32,
    pub flags: u32,
    pub device: i32,
    pub reserved: u32,
    pub heap: u64,
}

impl Options {
    pub const SYNC: u32 = 1;
    pub const DEVICE: u32 = 2;
    pub const STREAM_BOUND: u32 = 4;

    pub fn of(kind: Kind) -> Self {
        Self { kind: kind as u32, ..Self::default() }
    }

    pub fn aligned(self, alignment: u64) -> Self {
        Self { alignment, ..self }
    }

    pub fn sync(self) -> Self {
        Self { flags: self.flags | Self::SYNC, ..self }
    }

    pub fn bound(self) -> Self {
        Self { flags: self.flags | Self::STREAM_BOUND, ..self }
    }

    pub fn in_heap(self, heap: u64) -> Self {
        Self { heap, ..self }
    }

    pub fn on_device(self, device: i32) -> Self {
        Self { flags: self.flags | Self::DEVICE, device, ..self }
    }
}

// The statistics have one list of fields. The record of the ABI guards its layout.
#[allow(dead_code)]
#[path = "../../../../src/abi.rs"]
mod abi;
pub use abi::pool_stats_t as Stats;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockInfo {
    pub id: u64,
    pub address: u64,
    pub requested_bytes: u64,
    pub used_bytes: u64,
    pub stream: u64,
    pub age_ns: u64,
    pub tag: u64,
    pub device: i32,
    pub kind: u32,
    pub heap: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: Status,
    pub message: String,
}

impl Failure {
    #[track_caller]
    pub fn says(&self, words: &[&str]) {
        for word in words {
            assert!(self.message.contains(word), "no {word:?} in {self:?}");
        }
    }
}

pub type Outcome<T = ()> = Result<T, Failure>;

/// Asserts that a call failed with this status, and gives its failure.
#[track_caller]
pub fn refused<T: std::fmt::Debug>(outcome: Outcome<T>, status: Status) -> Failure {
    let failure = outcome.expect_err("the call should fail");
    assert_eq!(failure.status, status, "{}", failure.message);
    failure
}

type Callback = extern "C" fn(i32, usize, *mut c_void) -> i32;

macro_rules! exports {
    ($($name:ident($($arg:ty),*) -> $result:ty;)*) => {
        /// Device addresses, and sizes, are `u64` here: the library is 64-bit only.
        pub struct Pool {
            $($name: unsafe extern "C" fn($($arg),*) -> $result,)*
        }

        impl Pool {
            pub fn open(path: &Path) -> Self {
                // SAFETY: the types are the header's, and the library is leaked, so stays loaded.
                unsafe {
                    let library = Box::leak(Box::new(Library::new(path).expect("run `make lib`")));
                    Self { $($name: *library.get(stringify!($name)).unwrap(),)* }
                }
            }
        }
    };
}

exports! {
    pool_malloc(u64, Stream) -> u64;
    pool_free(u64, Stream) -> Status;
    pool_stats(i32, *mut c_void, usize) -> Status;
    pool_malloc_ex(*mut u64, u64, Stream, *const c_void, usize) -> Status;
    pool_malloc_sync(u64) -> u64;
    pool_free_sync(u64) -> Status;
    pool_record_stream(u64, Stream) -> Status;
    pool_register_stream(Stream) -> Status;
    pool_unregister_stream(Stream) -> Status;
    pool_trim(i32, u64) -> Status;
    pool_set_limit(i32, u64) -> Status;
    pool_enable_peer(i32, i32) -> Status;
    pool_export(u64, *mut Handle) -> Status;
    pool_import(*mut u64, *mut u64, *const Handle, i32) -> Status;
    pool_close_import(u64) -> Status;
    pool_query(u64, *mut c_void, usize) -> Status;
    pool_reset_peaks(i32) -> Status;
    pool_set_oom_callback(Option<Callback>, *mut c_void) -> Status;
    pool_heap_get(i32, *const c_char, *mut u64) -> Status;
    pool_graph_heap_create(i32, *mut u64) -> Status;
    pool_heap_sleep(u64, u32) -> Status;
    pool_heap_wake(u64) -> Status;
    pool_sleep(i32, u32) -> Status;
    pool_wake(i32) -> Status;
    pool_heap_stats(u64, *mut c_void, usize) -> Status;
    pool_heap_set_limit(u64, u64) -> Status;
    pool_heap_release(u64) -> Status;
    pool_replacement_malloc(*mut u64, u64, Stream, bool) -> Status;
    pool_replacement_free(u64, bool) -> Status;
    pool_last_status() -> Status;
    pool_last_error() -> *const c_char;
    pool_version() -> *const c_char;
}

macro_rules! call {
    ($pool:ident.$name:ident($($arg:expr),*)) => {{
        let function = $pool.$name;
        // SAFETY: host pointers among the arguments are NULL, or good for the size passed.
        #[allow(clippy::macro_metavars_in_unsafe)]
        unsafe { function($($arg),*) }
    }};
}

fn text(pointer: *const c_char) -> String {
    assert!(!pointer.is_null());
    // SAFETY: the library's texts are C strings that last until this thread's next failure.
    unsafe { CStr::from_ptr(pointer) }.to_str().unwrap().to_owned()
}

/// A pointer and size for a struct, or for bytes standing in for another version's struct.
fn out<T: ?Sized>(value: Option<&mut T>) -> (*mut c_void, usize) {
    value.map_or((std::ptr::null_mut(), 0), |value| {
        let size = size_of_val(value);
        (std::ptr::from_mut(value).cast(), size)
    })
}

impl Pool {
    pub fn last_failure(&self) -> Failure {
        Failure {
            status: call!(self.pool_last_status()),
            message: text(call!(self.pool_last_error())),
        }
    }

    /// What the hook on `cudaMalloc` calls.
    pub fn replacement_malloc(&self, size: u64) -> Outcome<u64> {
        let mut address = 0;
        let status = call!(self.pool_replacement_malloc(&mut address, size, Stream::NULL, false));
        self.check(status).map(|()| address)
    }

    /// What the hook on `cudaFree` calls. False if the free is left to CUDA.
    pub fn replacement_free(&self, address: u64) -> Outcome<bool> {
        match call!(self.pool_replacement_free(address, false)) {
            Status(-1) => Ok(false),
            status => self.check(status).map(|()| true),
        }
    }

    /// Every failure of every test is also the thread's last, and has a message.
    fn check(&self, status: Status) -> Outcome {
        if status == Status::SUCCESS {
            return Ok(());
        }
        let failure = self.last_failure();
        assert_eq!(failure.status, status);
        assert!(!failure.message.is_empty());
        Err(failure)
    }

    fn check_address(&self, address: u64, size: u64) -> Outcome<u64> {
        if address == 0 && size != 0 {
            self.check(call!(self.pool_last_status()))?;
            panic!("NULL without a failure");
        }
        Ok(address)
    }

    pub fn malloc(&self, size: u64, stream: Stream) -> Outcome<u64> {
        self.check_address(call!(self.pool_malloc(size, stream)), size)
    }

    pub fn malloc_sync(&self, size: u64) -> Outcome<u64> {
        self.check_address(call!(self.pool_malloc_sync(size)), size)
    }

    pub fn malloc_ex<T: ?Sized>(
        &self,
        size: u64,
        stream: Stream,
        options: Option<&T>,
    ) -> Outcome<u64> {
        let (options, length) = options.map_or((std::ptr::null(), 0), |options| {
            (std::ptr::from_ref(options).cast(), size_of_val(options))
        });
        let mut address = u64::MAX;
        let status = call!(self.pool_malloc_ex(&raw mut address, size, stream, options, length));
        assert_eq!(address == 0, status != Status::SUCCESS || size == 0);
        self.check(status).map(|()| address)
    }

    pub fn malloc_ex_without_out(&self, size: u64) -> Outcome {
        let (out, options) = (std::ptr::null_mut(), std::ptr::null());
        self.check(call!(self.pool_malloc_ex(out, size, Stream::NULL, options, 0)))
    }

    pub fn free(&self, address: u64, stream: Stream) -> Outcome {
        self.check(call!(self.pool_free(address, stream)))
    }

    pub fn free_sync(&self, address: u64) -> Outcome {
        self.check(call!(self.pool_free_sync(address)))
    }

    pub fn record_stream(&self, address: u64, stream: Stream) -> Outcome {
        self.check(call!(self.pool_record_stream(address, stream)))
    }

    pub fn register(&self, stream: Stream) -> Outcome {
        self.check(call!(self.pool_register_stream(stream)))
    }

    pub fn unregister(&self, stream: Stream) -> Outcome {
        self.check(call!(self.pool_unregister_stream(stream)))
    }

    pub fn trim(&self, device: i32, keep: u64) -> Outcome {
        self.check(call!(self.pool_trim(device, keep)))
    }

    pub fn set_limit(&self, device: i32, bytes: u64) -> Outcome {
        self.check(call!(self.pool_set_limit(device, bytes)))
    }

    pub fn enable_peer(&self, device: i32, peer: i32) -> Outcome {
        self.check(call!(self.pool_enable_peer(device, peer)))
    }

    pub fn export(&self, address: u64) -> Outcome<Handle> {
        let mut handle = [0; 128];
        self.check(call!(self.pool_export(address, &raw mut handle))).map(|()| handle)
    }

    /// Gives the address and the size.
    pub fn import(&self, handle: Option<&Handle>, device: i32) -> Outcome<(u64, u64)> {
        let (mut address, mut size) = (u64::MAX, u64::MAX);
        let handle = handle.map_or(std::ptr::null(), std::ptr::from_ref);
        let status = call!(self.pool_import(&raw mut address, &raw mut size, handle, device));
        assert!(status == Status::SUCCESS || (address, size) == (0, 0));
        self.check(status).map(|()| (address, size))
    }

    pub fn close_import(&self, address: u64) -> Outcome {
        self.check(call!(self.pool_close_import(address)))
    }

    pub fn reset_peaks(&self, device: i32) -> Outcome {
        self.check(call!(self.pool_reset_peaks(device)))
    }

    pub fn stats_into<T: ?Sized>(&self, device: i32, into: Option<&mut T>) -> Outcome {
        let (pointer, size) = out(into);
        self.check(call!(self.pool_stats(device, pointer, size)))
    }

    pub fn stats(&self, device: i32) -> Outcome<Stats> {
        let mut stats = Stats::default();
        self.stats_into(device, Some(&mut stats)).map(|()| stats)
    }

    /// `None` is a NULL name.
    pub fn heap_get_bytes(&self, device: i32, name: Option<&[u8]>) -> Outcome<u64> {
        let name = name.map(|name| CString::new(name).unwrap());
        let (name, mut heap) = (name.as_deref().map_or(std::ptr::null(), CStr::as_ptr), u64::MAX);
        let status = call!(self.pool_heap_get(device, name, &raw mut heap));
        assert_eq!(heap == 0, status != Status::SUCCESS);
        self.check(status).map(|()| heap)
    }

    pub fn heap_get(&self, device: i32, name: &str) -> Outcome<u64> {
        self.heap_get_bytes(device, Some(name.as_bytes()))
    }

    pub fn graph_heap_create(&self, device: i32) -> Outcome<u64> {
        let mut heap = u64::MAX;
        let status = call!(self.pool_graph_heap_create(device, &raw mut heap));
        assert_eq!(heap == 0, status != Status::SUCCESS);
        self.check(status).map(|()| heap)
    }

    pub fn graph_heap_create_without_out(&self) -> Outcome {
        self.check(call!(self.pool_graph_heap_create(0, std::ptr::null_mut())))
    }

    pub fn heap_stats(&self, heap: u64) -> Outcome<Stats> {
        let mut stats = Stats::default();
        let (pointer, size) = out(Some(&mut stats));
        self.check(call!(self.pool_heap_stats(heap, pointer, size))).map(|()| stats)
    }

    pub fn heap_sleep(&self, heap: u64, flags: u32) -> Outcome {
        self.check(call!(self.pool_heap_sleep(heap, flags)))
    }

    pub fn heap_wake(&self, heap: u64) -> Outcome {
        self.check(call!(self.pool_heap_wake(heap)))
    }

    pub fn sleep(&self, device: i32, flags: u32) -> Outcome {
        self.check(call!(self.pool_sleep(device, flags)))
    }

    pub fn wake(&self, device: i32) -> Outcome {
        self.check(call!(self.pool_wake(device)))
    }

    pub fn heap_set_limit(&self, heap: u64, bytes: u64) -> Outcome {
        self.check(call!(self.pool_heap_set_limit(heap, bytes)))
    }

    pub fn heap_release(&self, heap: u64) -> Outcome {
        self.check(call!(self.pool_heap_release(heap)))
    }

    pub fn query_into<T: ?Sized>(&self, address: u64, into: Option<&mut T>) -> Outcome {
        let (pointer, size) = out(into);
        self.check(call!(self.pool_query(address, pointer, size)))
    }

    pub fn query(&self, address: u64) -> Outcome<BlockInfo> {
        let mut info = BlockInfo::default();
        self.query_into(address, Some(&mut info)).map(|()| info)
    }

    /// `callback` gets the device and the size, and says whether to try again.
    pub fn on_out_of_memory<F: Fn(i32, u64) -> bool + Sync + 'static>(&self, callback: F) {
        extern "C" fn run<F: Fn(i32, u64) -> bool>(
            device: i32,
            size: usize,
            user: *mut c_void,
        ) -> i32 {
            // SAFETY: `user` is the box leaked below.
            unsafe { (*user.cast::<F>())(device, size as u64) }.into()
        }
        let user = Box::into_raw(Box::new(callback)).cast();
        self.check(call!(self.pool_set_oom_callback(Some(run::<F>), user))).unwrap();
    }

    pub fn remove_callback(&self) {
        self.check(call!(self.pool_set_oom_callback(None, std::ptr::null_mut()))).unwrap();
    }

    pub fn version(&self) -> String {
        text(call!(self.pool_version()))
    }
}
