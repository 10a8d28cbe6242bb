//! An allocator as C functions. Every allocator is called this way, so none is inlined into a
//! timed loop and each pays the same for the call.

use std::ffi::{CStr, c_char, c_int};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use cudasim_api::Stream;
use libloading::Library;
use vmmpool_cli::pool::{FLAG_STREAM_BOUND, Options};
use vmmpool_cli::replay::Allocator;
use vmmpool_cli::trace::Block;

pub type Status = i32;
pub const OUT_OF_MEMORY: Status = 1;
pub const DRIVER_ERROR: Status = 5;

/// The functions have the meaning of their namesakes in vmmpool.h.
#[derive(Clone, Copy)]
pub struct Calls {
    pub malloc: extern "C" fn(usize, Stream) -> u64,
    pub free: extern "C" fn(u64, Stream) -> Status,
    pub record_stream: extern "C" fn(u64, Stream) -> Status,
    pub register_stream: Option<extern "C" fn(Stream) -> Status>,
    pub trim: Option<extern "C" fn(c_int, usize) -> Status>,
    pub last_status: extern "C" fn() -> Status,
    pub last_error: extern "C" fn() -> *const c_char,
}

/// Loads a library for good.
pub fn open(path: &Path) -> Result<&'static Library> {
    // SAFETY: these are the project's libraries and PyTorch's, and they are never unloaded.
    let library = unsafe { Library::new(path) };
    let library = library.with_context(|| format!("cannot load {}", path.display()))?;
    Ok(Box::leak(Box::new(library)))
}

impl Calls {
    pub fn pool(path: &Path) -> Result<Self> {
        Self::bind(open(path)?, "pool")
    }

    /// The pool, with every block stream-bound, as under PyTorch.
    pub fn stream_bound_pool(path: &Path) -> Result<Self> {
        type MallocEx =
            unsafe extern "C" fn(*mut u64, usize, Stream, *const Options, usize) -> Status;
        static MALLOC_EX: OnceLock<MallocEx> = OnceLock::new();
        extern "C" fn malloc(bytes: usize, stream: Stream) -> u64 {
            let (mut address, malloc_ex) = (0, MALLOC_EX.get().expect("it was just set"));
            let options = Options { flags: FLAG_STREAM_BOUND, ..Options::default() };
            // SAFETY: `address` is writable, and `options` readable for the size given.
            unsafe { malloc_ex(&mut address, bytes, stream, &options, size_of::<Options>()) };
            address
        }
        let library = open(path)?;
        // SAFETY: the type is the symbol's declaration in vmmpool.h.
        let malloc_ex = *unsafe { library.get::<MallocEx>("pool_malloc_ex") }?;
        MALLOC_EX.get_or_init(|| malloc_ex);
        Ok(Self { malloc, ..Self::bind(library, "pool")? })
    }

    /// PyTorch's allocator, from `torch_peer.cpp`. It reads its settings as it is loaded.
    pub fn torch(path: &Path) -> Result<Self> {
        let library = open(path)?;
        let calls = Self::bind(library, "peer")?;
        // SAFETY: the type is the symbol's definition in torch_peer.cpp.
        let start = unsafe { library.get::<extern "C" fn() -> Status>("peer_start") }?;
        calls.check(start())?;
        Ok(calls)
    }

    fn bind(library: &'static Library, prefix: &str) -> Result<Self> {
        let name = |call: &str| format!("{prefix}_{call}");
        // SAFETY: each field's type is its symbol's declaration in vmmpool.h or torch_peer.cpp.
        unsafe {
            Ok(Self {
                malloc: *library.get(name("malloc"))?,
                free: *library.get(name("free"))?,
                record_stream: *library.get(name("record_stream"))?,
                register_stream: library.get(name("register_stream")).ok().map(|call| *call),
                trim: Some(*library.get(name("trim"))?),
                last_status: *library.get(name("last_status"))?,
                last_error: *library.get(name("last_error"))?,
            })
        }
    }

    /// An allocation that must succeed.
    #[inline(always)]
    pub fn take(&self, bytes: u64, stream: Stream) -> Result<u64> {
        let address = (self.malloc)(bytes as usize, stream);
        ensure!(address != 0 || bytes == 0, self.error());
        Ok(address)
    }

    #[inline(always)]
    pub fn give(&self, address: u64, stream: Stream) -> Result<()> {
        self.check((self.free)(address, stream))
    }

    pub fn register(&self, stream: Stream) -> Result<()> {
        self.check(self.register_stream.map_or(0, |register| register(stream)))
    }

    #[inline(always)]
    pub fn check(&self, status: Status) -> Result<()> {
        ensure!(status == 0, self.error());
        Ok(())
    }

    #[cold]
    fn error(&self) -> anyhow::Error {
        // SAFETY: the message is a C string that stays until this thread's next failure.
        let message = unsafe { CStr::from_ptr((self.last_error)()) };
        anyhow!("{}", message.to_string_lossy())
    }
}

/// For a [`Workload`](crate::compare::Workload), in which every call names a stream.
impl Allocator for Calls {
    fn allocate(&mut self, block: &Block, stream: Option<Stream>) -> Result<Option<u64>> {
        match self.take(block.bytes, stream.unwrap_or_default()) {
            Err(_) if (self.last_status)() == OUT_OF_MEMORY => Ok(None),
            result => result.map(Some),
        }
    }

    fn free(&mut self, address: u64, stream: Option<Stream>) -> Result<()> {
        self.give(address, stream.unwrap_or_default())
    }

    fn record_stream(&mut self, address: u64, stream: Stream) -> Result<()> {
        self.check((self.record_stream)(address, stream))
    }

    fn register_stream(&mut self, stream: Stream) -> Result<()> {
        self.register(stream)
    }

    fn trim(&mut self, keep_bytes: u64) -> Result<()> {
        self.check(self.trim.map_or(0, |trim| trim(0, keep_bytes as usize)))
    }
}
