//! The graph that a stream is capturing into: its end, and the order of its nodes.
//!
//! It asks the driver about a capture, and attaches user objects to graphs. Invariant: nothing here
//! adds a node to a graph.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::{CUgraph, CUuserObject};

use super::Stream;
use super::stream::STATUS_ACTIVE;
use super::table::{Node, call, checked, table};
use crate::error::Result;
use crate::hash;

const DESTRUCTOR_NOT_SYNCHRONIZED: u32 = 1;
const MOVE_REFERENCE: u32 = 1;

#[derive(PartialEq)]
pub struct Graph {
    /// Unique for the life of the process.
    pub capture: u64,
    handle: CUgraph,
    /// The nodes that the stream's next one will depend on.
    pub tips: Vec<Node>,
}

/// Runs on a driver thread, where it may neither call CUDA nor wait for anything that does.
pub type Destructor = extern "C" fn(*mut c_void);

/// A driver thread that a host function holds up must not hold up an allocation for ever.
const DESTRUCTOR_PATIENCE: Duration = Duration::from_millis(500);

fn user_object(destructor: Destructor, data: *mut c_void) -> Result<CUuserObject> {
    let mut object = null_mut();
    // SAFETY: `object` is a valid out-parameter, and the library is never unloaded.
    unsafe {
        call!(cuUserObjectCreate(&mut object, data, destructor, 1, DESTRUCTOR_NOT_SYNCHRONIZED))
    }?;
    Ok(object)
}

/// Returns once the driver has reported the graphs that were destroyed before this call. It does
/// so on a thread of its own, so this puts one more destructor in that thread's queue.
pub fn wait_for_destructors() -> Result<()> {
    static RUN: (Mutex<u64>, Condvar) = (Mutex::new(0), Condvar::new());
    static QUEUED: AtomicU64 = AtomicU64::new(0);
    extern "C" fn report(number: *mut c_void) {
        let mut latest = RUN.0.lock().unwrap_or_else(PoisonError::into_inner);
        *latest = (number.addr() as u64).max(*latest);
        RUN.1.notify_all();
    }
    let number = QUEUED.fetch_add(1, Ordering::SeqCst) + 1;
    let object = user_object(report, std::ptr::without_provenance_mut(number as usize))?;
    // SAFETY: this gives back the one reference that it was created with.
    unsafe { call!(cuUserObjectRelease(object, 1)) }?;
    let latest = RUN.0.lock().unwrap_or_else(PoisonError::into_inner);
    drop(RUN.1.wait_timeout_while(latest, DESTRUCTOR_PATIENCE, |latest| *latest < number));
    Ok(())
}

impl Graph {
    /// The capture under way, or `None` if another thread has just invalidated it.
    pub fn of(stream: Stream) -> Result<Option<Self>> {
        // The tips are the driver's own array, which another thread's launch on this stream may
        // replace while it is copied. A torn copy must not go back to the driver as nodes.
        let mut graph = Self::read(stream)?;
        loop {
            match Self::read(stream)? {
                again if again == graph => return Ok(graph),
                again => graph = again,
            }
        }
    }

    fn read(stream: Stream) -> Result<Option<Self>> {
        let (mut status, mut capture, mut handle) = (0, 0, null_mut());
        let (mut tips, mut edges, mut count) = (null(), null(), 0);
        let (stream, status_out, id) = (stream.raw(), &raw mut status, &raw mut capture);
        // SAFETY: the stream is alive, each out-parameter is valid, and `tips` has `count` nodes.
        let tips = unsafe {
            match table().cuStreamGetCaptureInfo_v3 {
                Some(info) => checked(
                    "cuStreamGetCaptureInfo",
                    info(stream, status_out, id, &mut handle, &mut tips, &mut edges, &mut count),
                ),
                None => call!(cuStreamGetCaptureInfo_v2(
                    stream,
                    status_out,
                    id,
                    &mut handle,
                    &mut tips,
                    &mut count
                )),
            }?;
            (0..count).map(|index| tips.add(index).read_volatile()).collect()
        };
        Ok((status == STATUS_ACTIVE).then_some(Self { capture, handle, tips }))
    }

    /// Whether the stream's next node will be ordered after all of `earlier`. On one stream the
    /// search visits about as many nodes as were captured since then.
    pub fn follows(&self, earlier: &[Node]) -> Result<bool> {
        let (mut missing, mut seen) = (earlier.to_vec(), hash::new());
        let mut queue = VecDeque::from(self.tips.clone());
        while let Some(node) = queue.pop_front() {
            missing.retain(|&other| other != node);
            if missing.is_empty() {
                break;
            }
            if seen.insert(node, ()).is_none() {
                queue.extend(dependencies(node)?);
            }
        }
        Ok(missing.is_empty())
    }

    /// Runs `destructor` on `data` once the graph, its clones, executables and launches are all
    /// gone. After a failure that may happen at any time, or never.
    pub fn when_gone<T: Sync>(&self, destructor: Destructor, data: &'static T) -> Result<()> {
        let object = user_object(destructor, std::ptr::from_ref(data).cast_mut().cast())?;
        // SAFETY: the graph is alive while its stream captures.
        unsafe {
            call!(cuGraphRetainUserObject(self.handle, object, 1, MOVE_REFERENCE))
                .inspect_err(|_| drop(call!(cuUserObjectRelease(object, 1))))
        }
    }
}

fn dependencies(node: Node) -> Result<Vec<Node>> {
    // SAFETY: nodes cannot be removed during a capture, and both arrays are NULL or have `count` slots.
    let ask = |nodes: *mut Node, edges: *mut u64, count: &mut usize| unsafe {
        match table().cuGraphNodeGetDependencies_v2 {
            Some(get) => checked("cuGraphNodeGetDependencies", get(node, nodes, edges, count)),
            None => call!(cuGraphNodeGetDependencies(node, nodes, count)),
        }
    };
    let mut count = 0;
    ask(null_mut(), null_mut(), &mut count)?;
    let (mut nodes, mut edges) = (vec![0; count], vec![0; count]);
    if count > 0 {
        ask(nodes.as_mut_ptr(), edges.as_mut_ptr(), &mut count)?;
    }
    nodes.truncate(count);
    Ok(nodes)
}
