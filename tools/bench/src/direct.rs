//! The driver's own allocators, which are what `cudaMalloc` and `cudaMallocAsync` call.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char};

use anyhow::Result;
use cudasim_api::{Cuda, Error, MemPool, Stream};

use crate::calls::{Calls, DRIVER_ERROR, OUT_OF_MEMORY, Status};

const RELEASE_THRESHOLD: i32 = 4;

struct State {
    cuda: &'static Cuda,
    /// The other streams of each block that has any.
    users: BTreeMap<u64, Vec<Stream>>,
    failure: (Status, CString),
}

thread_local! {
    static STATE: RefCell<Option<State>> = const { RefCell::new(None) };
}

/// `cuMemAlloc` and `cuMemFree`, for this thread. That free waits for every stream.
pub fn plain(cuda: &'static Cuda) -> Calls {
    extern "C" fn malloc(bytes: usize, _: Stream) -> u64 {
        call(|state| state.cuda.mem_alloc(bytes)).unwrap_or(0)
    }
    extern "C" fn free(address: u64, _: Stream) -> Status {
        status(|state| state.cuda.mem_free(address))
    }
    extern "C" fn record_stream(_: u64, _: Stream) -> Status {
        0
    }
    if let Some(sim) = cuda.sim() {
        sim.set("free_waits", 1);
    }
    STATE.set(Some(State { cuda, users: BTreeMap::new(), failure: Default::default() }));
    Calls {
        malloc,
        free,
        record_stream,
        register_stream: None,
        trim: None,
        last_status,
        last_error,
    }
}

/// `cuMemAllocAsync` and `cuMemFreeAsync`, for this thread, at their best: the driver keeps its
/// cache across synchronizations.
pub fn stream_ordered(cuda: &'static Cuda) -> Result<Calls> {
    extern "C" fn malloc(bytes: usize, stream: Stream) -> u64 {
        call(|state| state.cuda.mem_alloc_async(bytes, stream)).unwrap_or(0)
    }
    extern "C" fn free(address: u64, stream: Stream) -> Status {
        status(|state| {
            for user in state.users.remove(&address).unwrap_or_default() {
                state.cuda.stream_wait_stream(stream, user)?;
            }
            state.cuda.mem_free_async(address, stream)
        })
    }
    extern "C" fn record_stream(address: u64, stream: Stream) -> Status {
        status(|state| {
            state.users.entry(address).or_default().push(stream);
            Ok(())
        })
    }
    let (mut pool, mut keep) = (MemPool::NULL, u64::MAX);
    // SAFETY: both pointers are to locals of the types that the calls take.
    unsafe {
        Error::check((cuda.raw.cuDeviceGetDefaultMemPool)(&raw mut pool, 0))?;
        let value = (&raw mut keep).cast();
        Error::check((cuda.raw.cuMemPoolSetAttribute)(pool, RELEASE_THRESHOLD, value))?;
    }
    Ok(Calls { malloc, free, record_stream, ..plain(cuda) })
}

fn with<T>(work: impl FnOnce(&mut State) -> T) -> T {
    STATE.with_borrow_mut(|state| work(state.as_mut().expect("this thread made the calls")))
}

fn call<T>(work: impl FnOnce(&mut State) -> Result<T, Error>) -> Result<T, Status> {
    with(|state| {
        work(state).map_err(|error| {
            let status = match error {
                Error::OUT_OF_MEMORY => OUT_OF_MEMORY,
                _ => DRIVER_ERROR,
            };
            let name = CString::new(state.cuda.error_name(error));
            state.failure = (status, name.unwrap_or_default());
            status
        })
    })
}

fn status(work: impl FnOnce(&mut State) -> Result<(), Error>) -> Status {
    call(work).err().unwrap_or(0)
}

extern "C" fn last_status() -> Status {
    with(|state| state.failure.0)
}

extern "C" fn last_error() -> *const c_char {
    with(|state| state.failure.1.as_ptr())
}
