//! The shipped library, loaded at run time and called through its C interface.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use anyhow::{Context, Result, bail, ensure};
use cudasim_api::Stream;
use libloading::Library;

use crate::heap::{self, Heap};
use crate::locate;
use crate::replay::Allocator;
use crate::snapshot::Snapshot;
use crate::stats::Stats;
use crate::tensors::{PoolEvent, PoolId, Tensors};
use crate::trace::{Block, DEFAULT_HEAP, GraphHeap, HeapId, Kind, Rule};

type Status = i32;
/// `pool_heap_t`.
type HeapHandle = u64;
const OUT_OF_MEMORY: Status = 1;
const FLAG_SYNC: u32 = 1;
pub const SLEEP_DISCARD: u32 = 1;
pub const SLEEP_KEEP_BUFFER: u32 = 2;
pub const FLAG_STREAM_BOUND: u32 = 4;

/// `pool_options_t`.
#[repr(C)]
#[derive(Default)]
pub struct Options {
    pub alignment: u64,
    pub tag: u64,
    pub kind: u32,
    pub flags: u32,
    pub device: i32,
    pub reserved: u32,
    pub heap: HeapHandle,
}

/// The library's functions for named heaps.
#[derive(Clone, Copy)]
struct HeapCalls {
    get: unsafe extern "C" fn(c_int, *const c_char, *mut HeapHandle) -> Status,
    stats: unsafe extern "C" fn(HeapHandle, *mut Stats, usize) -> Status,
    set_limit: extern "C" fn(HeapHandle, usize) -> Status,
    release: extern "C" fn(HeapHandle) -> Status,
}

impl HeapCalls {
    fn find(library: &Library) -> Result<Self, libloading::Error> {
        // SAFETY: each field's type is its symbol's declaration in vmmpool.h.
        unsafe {
            Ok(Self {
                get: *library.get("pool_heap_get")?,
                stats: *library.get("pool_heap_stats")?,
                set_limit: *library.get("pool_heap_set_limit")?,
                release: *library.get("pool_heap_release")?,
            })
        }
    }
}

#[derive(Clone)]
struct DeclaredHeap {
    name: String,
    handle: HeapHandle,
    is_for_graphs: bool,
    /// PyTorch's id, if it is one of its pools.
    pool: Option<PoolId>,
    /// A released heap's last statistics: the library no longer gives them.
    at_release: Option<Stats>,
}

/// The process's pool. Blocks are numbers, which the pool checks before it trusts them.
#[derive(Clone)]
pub struct Pool {
    library: &'static Library,
    malloc: extern "C" fn(usize, Stream) -> u64,
    malloc_ex: unsafe extern "C" fn(*mut u64, usize, Stream, *const Options, usize) -> Status,
    free: extern "C" fn(u64, Stream) -> Status,
    free_sync: extern "C" fn(u64) -> Status,
    record_stream: extern "C" fn(u64, Stream) -> Status,
    register_stream: extern "C" fn(Stream) -> Status,
    trim: extern "C" fn(c_int, usize) -> Status,
    set_limit: extern "C" fn(c_int, usize) -> Status,
    stats: unsafe extern "C" fn(c_int, *mut Stats, usize) -> Status,
    last_status: extern "C" fn() -> Status,
    last_error: extern "C" fn() -> *const c_char,
    version: extern "C" fn() -> *const c_char,
    /// `None` for a library that is older than named heaps.
    heap_calls: Option<HeapCalls>,
    /// By `HeapId`.
    heaps: Vec<DeclaredHeap>,
    /// `None` until `serve_tensors`.
    tensors: Option<Tensors>,
    /// The device that statistics, trims, limits and heaps are for.
    pub device: c_int,
    /// Whether blocks that have a stream, and no rule of their own, are stream-bound.
    pub bound: bool,
    /// No limit is set above this.
    pub highest_limit: u64,
}

impl Pool {
    /// Loads the library that is shipped with this executable. It takes whichever
    /// `libcuda.so.1` is already loaded.
    pub fn load() -> Result<Self> {
        let path = locate::library()?;
        // SAFETY: loading the library starts nothing, and it is never unloaded. Each field's type
        // is its symbol's declaration in vmmpool.h.
        let load = || unsafe {
            let library: &Library = Box::leak(Box::new(Library::new(&path)?));
            Ok::<_, libloading::Error>(Self {
                library,
                malloc: *library.get("pool_malloc")?,
                malloc_ex: *library.get("pool_malloc_ex")?,
                free: *library.get("pool_free")?,
                free_sync: *library.get("pool_free_sync")?,
                record_stream: *library.get("pool_record_stream")?,
                register_stream: *library.get("pool_register_stream")?,
                trim: *library.get("pool_trim")?,
                set_limit: *library.get("pool_set_limit")?,
                stats: *library.get("pool_stats")?,
                last_status: *library.get("pool_last_status")?,
                last_error: *library.get("pool_last_error")?,
                version: *library.get("pool_version")?,
                heap_calls: HeapCalls::find(library).ok(),
                heaps: Vec::new(),
                tensors: None,
                device: 0,
                bound: false,
                highest_limit: u64::MAX,
            })
        };
        load().with_context(|| format!("cannot load {}", path.display()))
    }

    /// Stands in for PyTorch from here on, which blocks under `Rule::Tensor` and their pools need.
    pub fn serve_tensors(&mut self) -> Result<()> {
        let stale = "the library beside this command is of another version: install vmmpool again";
        self.tensors = Some(Tensors::attach(self.library, self.device).context(stale)?);
        Ok(())
    }

    fn tensors(&mut self) -> Result<&mut Tensors> {
        self.tensors.as_mut().context("the pool was not asked to serve tensors")
    }

    fn allocate_tensor(&mut self, block: &Block, stream: Stream) -> Result<Option<u64>> {
        let heap = self.heaps.get(block.heap as usize).filter(|_| block.heap != DEFAULT_HEAP);
        let (handle, pool) = heap.map_or((0, None), |heap| (heap.handle, heap.pool));
        let (tensors, bytes) = (self.tensors()?, block.bytes as usize);
        let address = match pool {
            Some(pool) => {
                if block.kind == Kind::Fixed {
                    tensors.note(pool, PoolEvent::NoSplit);
                }
                tensors.allocate_in_pool(bytes, stream, pool)
            }
            None => tensors.allocate(bytes, stream, handle),
        };
        match address {
            0 if (self.last_status)() == OUT_OF_MEMORY => Ok(None),
            0 => bail!(self.last_error()),
            _ => Ok(Some(address)),
        }
    }

    pub fn stats(&self) -> Result<Stats> {
        let mut stats = Stats::default();
        // SAFETY: `stats` is writable for the size given.
        self.check(unsafe { (self.stats)(self.device, &mut stats, size_of::<Stats>()) })?;
        Ok(stats)
    }

    /// Each heap that was declared, as it is now or was at its release.
    pub fn heaps(&self) -> Result<Vec<Heap>> {
        let describe = |heap: &DeclaredHeap| {
            let stats = heap.at_release.map_or_else(|| self.heap_stats(heap.handle), Ok)?;
            Ok(Heap { name: heap.name.clone(), released: heap.at_release.is_some(), stats })
        };
        self.heaps.iter().map(describe).collect()
    }

    fn heap_stats(&self, heap: HeapHandle) -> Result<Stats> {
        let (heap_stats, mut stats) = (self.heap_calls()?.stats, Stats::default());
        // SAFETY: `stats` is writable for the size given.
        self.check(unsafe { heap_stats(heap, &mut stats, size_of::<Stats>()) })?;
        Ok(stats)
    }

    fn heap_calls(&self) -> Result<HeapCalls> {
        self.heap_calls.with_context(|| {
            format!(
                "the trace has named heaps, and the library beside this command ({}) is older \
                 than they are: install vmmpool again",
                self.version()
            )
        })
    }

    /// With `POOL_SLEEP_*` flags. No heap means each one.
    pub fn sleep_with(&self, heap: Option<HeapId>, flags: u32) -> Result<()> {
        type Call<T> = extern "C" fn(T, u32) -> Status;
        // SAFETY: the types are the symbols' declarations in vmmpool.h.
        let (one, all): (Call<HeapHandle>, Call<c_int>) =
            unsafe { (self.newer("pool_heap_sleep")?, self.newer("pool_sleep")?) };
        self.check(match heap {
            Some(heap) => one(self.heaps[heap as usize].handle, flags),
            None => all(self.device, flags),
        })
    }

    /// A function that an older library lacks.
    ///
    /// # Safety
    /// `F` must be the function's type.
    unsafe fn newer<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        let function = unsafe { self.library.get::<F>(name) };
        let lacks =
            || format!("the library beside this command has no {name}: install vmmpool again");
        Ok(*function.with_context(lacks)?)
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        type Call = unsafe extern "C" fn(c_int, *mut c_void, usize, *mut usize) -> Status;
        // SAFETY: the type is the symbol's declaration in vmmpool.h.
        let snapshot = *unsafe { self.library.get::<Call>("pool_snapshot") }?;
        let mut json = vec![0u8; 1 << 20];
        loop {
            let (buffer, mut length) = (json.as_mut_ptr().cast(), 0);
            // SAFETY: `json` is writable for the capacity given, and so is `length`.
            self.check(unsafe { snapshot(self.device, buffer, json.len(), &mut length) })?;
            if length <= json.len() {
                return Snapshot::parse(&json[..length - 1]);
            }
            json.resize(length * 2, 0);
        }
    }

    pub fn version(&self) -> String {
        // SAFETY: the version is a static C string.
        unsafe { CStr::from_ptr((self.version)()) }.to_string_lossy().into_owned()
    }

    pub fn last_error(&self) -> String {
        // SAFETY: the message is a C string that stays until this thread's next failure.
        unsafe { CStr::from_ptr((self.last_error)()) }.to_string_lossy().into_owned()
    }

    fn check(&self, status: Status) -> Result<()> {
        if status != 0 {
            bail!(self.last_error());
        }
        Ok(())
    }
}

impl Allocator for Pool {
    fn allocate(&mut self, block: &Block, stream: Option<Stream>) -> Result<Option<u64>> {
        let &Block { bytes, kind, alignment, tag, heap, rule, .. } = block;
        if let (Rule::Tensor, Some(stream), 1..) = (rule, stream, bytes) {
            return self.allocate_tensor(block, stream);
        }
        let is_for_graphs = || self.heaps.get(heap as usize).is_some_and(|it| it.is_for_graphs);
        let bound = rule == Rule::Bound || (self.bound && !is_for_graphs());
        let heap = if heap == DEFAULT_HEAP { 0 } else { self.heaps[heap as usize].handle };
        let plain = (kind, alignment, tag, heap, bound) == (Kind::Device, 0, 0, 0, false);
        let mut address = 0;
        let status = match stream {
            Some(stream) if plain => {
                address = (self.malloc)(bytes as usize, stream);
                if address == 0 && bytes != 0 { (self.last_status)() } else { 0 }
            }
            _ => {
                let flags = match stream {
                    None => FLAG_SYNC,
                    Some(_) if bound => FLAG_STREAM_BOUND,
                    Some(_) => 0,
                };
                let kind = kind as u32;
                let options = Options { alignment, tag, kind, flags, heap, ..Options::default() };
                let (stream, size) = (stream.unwrap_or(Stream::NULL), size_of::<Options>());
                // SAFETY: `address` is writable, and `options` readable for the size given.
                unsafe {
                    (self.malloc_ex)(
                        &mut address,
                        bytes as usize,
                        stream,
                        ptr::from_ref(&options),
                        size,
                    )
                }
            }
        };
        if status == OUT_OF_MEMORY {
            return Ok(None);
        }
        self.check(status).map(|()| Some(address))
    }

    fn free(&mut self, address: u64, stream: Option<Stream>) -> Result<()> {
        if let Some(is_freed) = self.tensors.as_ref().and_then(|tensors| tensors.free(address)) {
            ensure!(is_freed, self.last_error());
            return Ok(());
        }
        self.check(match stream {
            Some(stream) => (self.free)(address, stream),
            None => (self.free_sync)(address),
        })
    }

    fn record_stream(&mut self, address: u64, stream: Stream) -> Result<()> {
        let of_tensor = self.tensors.as_ref().and_then(|it| it.record_stream(address, stream));
        self.check(of_tensor.unwrap_or_else(|| (self.record_stream)(address, stream)))
    }

    fn register_stream(&mut self, stream: Stream) -> Result<()> {
        self.check((self.register_stream)(stream))
    }

    fn trim(&mut self, keep_bytes: u64) -> Result<()> {
        self.check(match &self.tensors {
            Some(tensors) if keep_bytes == 0 => tensors.empty_cache(),
            _ => (self.trim)(self.device, keep_bytes as usize),
        })
    }

    fn set_limit(&mut self, bytes: u64) -> Result<()> {
        self.check((self.set_limit)(self.device, bytes.min(self.highest_limit) as usize))
    }

    fn declare_heap(&mut self, name: &str, graphs: Option<GraphHeap>) -> Result<()> {
        let (mut handle, mut pool) = (0, None);
        let status = match graphs {
            None => {
                let (get, c_name) = (self.heap_calls()?.get, CString::new(name)?);
                // SAFETY: `c_name` is a C string, and `handle` is writable.
                unsafe { get(self.device, c_name.as_ptr(), &mut handle) }
            }
            Some(GraphHeap::Shared) => {
                type Call = extern "C" fn(c_int, &mut HeapHandle) -> Status;
                // SAFETY: the type is the symbol's declaration in vmmpool.h.
                let create: Call = unsafe { self.newer("pool_graph_heap_create") }?;
                create(self.device, &mut handle)
            }
            Some(GraphHeap::PyTorch) => {
                // With the job's own id, the library's messages name the pool as the file does.
                let id = heap::pool_id(name).unwrap_or((u64::MAX, self.heaps.len() as u64)).into();
                let tensors = self.tensors()?;
                let status = tensors.note(id, PoolEvent::Used);
                (handle, pool) = (tensors.heap_of_pool(id), Some(id));
                status
            }
        };
        self.check(status)?;
        let (name, is_for_graphs) = (name.into(), graphs.is_some());
        self.heaps.push(DeclaredHeap { name, handle, is_for_graphs, pool, at_release: None });
        Ok(())
    }

    fn set_capturing(&mut self, is_capturing: bool) -> Result<()> {
        let Some(tensors) = &mut self.tensors else { return Ok(()) };
        let status = if is_capturing { tensors.begin_capture() } else { tensors.end_capture() };
        self.check(status)
    }

    fn set_heap_limit(&mut self, heap: HeapId, bytes: u64) -> Result<()> {
        self.check((self.heap_calls()?.set_limit)(self.heaps[heap as usize].handle, bytes as usize))
    }

    fn sleep(&mut self, heap: Option<HeapId>, discards: bool) -> Result<()> {
        self.sleep_with(heap, if discards { SLEEP_DISCARD } else { 0 })
    }

    fn wake(&mut self, heap: Option<HeapId>) -> Result<bool> {
        type Call<T> = extern "C" fn(T) -> Status;
        // SAFETY: the types are the symbols' declarations in vmmpool.h.
        let (one, all): (Call<HeapHandle>, Call<c_int>) =
            unsafe { (self.newer("pool_heap_wake")?, self.newer("pool_wake")?) };
        match heap.map_or_else(|| all(self.device), |heap| one(self.heaps[heap as usize].handle)) {
            OUT_OF_MEMORY => Ok(false),
            status => self.check(status).map(|()| true),
        }
    }

    fn release_heap(&mut self, heap: HeapId) -> Result<()> {
        let handle = self.heaps[heap as usize].handle;
        self.heaps[heap as usize].at_release = Some(self.heap_stats(handle)?);
        let status = match self.heaps[heap as usize].pool {
            Some(pool) => self.tensors()?.note(pool, PoolEvent::Released),
            None => (self.heap_calls()?.release)(handle),
        };
        self.check(status)
    }
}
