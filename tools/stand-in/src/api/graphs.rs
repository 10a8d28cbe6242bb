//! Capture, graph and user object calls.

use std::ffi::c_void;

use super::arguments::{Out, valid};
use crate::entry::thread::{self, CaptureMode};
use crate::error::{Code, Result};
use crate::model::{Callback, lock};

const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

driver_calls! {
    fn cuThreadExchangeStreamCaptureMode(mode: Out<i32>) {
        mode.put(thread::exchange_capture_mode(CaptureMode::from_c(mode.get()?)?) as i32)
    }

    fn cuStreamBeginCapture_v2 / cuStreamBeginCapture_v2_ptsz(stream: u64, mode: i32) {
        lock().begin_capture(stream, CaptureMode::from_c(mode)?)
    }

    fn cuStreamEndCapture / cuStreamEndCapture_ptsz(stream: u64, graph: Out<u64>) {
        graph.put(0)?;
        graph.put(lock().end_capture(stream)?)
    }

    fn cuStreamIsCapturing / cuStreamIsCapturing_ptsz(stream: u64, status: Out<i32>) {
        status.put(lock().capture_info(stream)?.status)
    }

    fn cuStreamGetCaptureInfo_v2 / cuStreamGetCaptureInfo_v2_ptsz(
        stream: u64, status: Out<i32>, id: Out<u64>, graph: Out<u64>, nodes: Out<u64>, count: Out<u64>,
    ) {
        capture_info(stream, &status, [&id, &graph, &nodes, &count])
    }

    fn cuStreamGetCaptureInfo_v3 / cuStreamGetCaptureInfo_v3_ptsz(
        stream: u64, status: Out<i32>, id: Out<u64>, graph: Out<u64>, nodes: Out<u64>, edges: Out<u64>, count: Out<u64>,
    ) {
        // No edge has data here.
        edges.offer(0);
        capture_info(stream, &status, [&id, &graph, &nodes, &count])
    }

    fn cuGraphNodeGetDependencies(node: u64, nodes: Out<u64>, count: Out<usize>) {
        dependencies(node, &nodes, None, &count)
    }

    fn cuGraphNodeGetDependencies_v2(node: u64, nodes: Out<u64>, edges: Out<u64>, count: Out<usize>) {
        valid(edges.is_null() || !nodes.is_null())?;
        dependencies(node, &nodes, Some(&edges).filter(|edges| !edges.is_null()), &count)
    }

    fn cuGraphGetNodes(graph: u64, nodes: Out<u64>, count: Out<usize>) {
        if nodes.is_null() { count.put(lock().count_nodes(graph)?) } else { Err(Code::NOT_SUPPORTED) }
    }

    fn cuGraphClone(clone: Out<u64>, graph: u64) {
        valid(!clone.is_null())?;
        clone.put(lock().clone_graph(graph)?)
    }

    fn cuGraphDestroy(graph: u64) {
        lock().destroy_graph(graph)
    }

    fn cuGraphInstantiateWithFlags(executable: Out<u64>, graph: u64, _flags: u64) {
        valid(!executable.is_null())?;
        executable.put(lock().instantiate(graph)?)
    }

    fn cuGraphLaunch / cuGraphLaunch_ptsz(executable: u64, stream: u64) {
        lock().launch(executable, stream)
    }

    fn cuGraphExecDestroy(executable: u64) {
        lock().destroy_executable(executable)
    }

    fn cuUserObjectCreate(
        object: Out<u64>, data: usize, destructor: Option<extern "C" fn(*mut c_void)>, references: u32, flags: u32,
    ) {
        valid(references > 0 && flags == NO_DESTRUCTOR_SYNC && !object.is_null())?;
        let destructor = Callback { function: destructor.ok_or(Code::INVALID_VALUE)?, data };
        object.put(lock().create_object(destructor, references.into()))
    }

    fn cuUserObjectRetain(object: u64, count: u32) {
        valid(count > 0)?;
        lock().retain_object(object, count.into())
    }

    fn cuUserObjectRelease(object: u64, count: u32) {
        valid(count > 0)?;
        lock().release_object(object, count.into())
    }

    fn cuGraphRetainUserObject(graph: u64, object: u64, count: u32, flags: u32) {
        valid(count > 0 && flags <= MOVE)?;
        lock().attach_object(graph, object, count.into(), flags == MOVE)
    }
}

fn capture_info(
    stream: u64,
    status: &Out<i32>,
    [id, graph, nodes, count]: [&Out<u64>; 4],
) -> Result {
    let info = lock().capture_info(stream)?;
    id.offer(info.id);
    graph.offer(info.graph);
    nodes.offer(info.tips.0);
    count.offer(info.tips.1);
    status.put(info.status)
}

/// With `nodes`, `count` comes in as its length. Slots that are left over are zeroed.
fn dependencies(
    node: u64,
    nodes: &Out<u64>,
    edges: Option<&Out<u64>>,
    count: &Out<usize>,
) -> Result {
    let driver = lock();
    let found = driver.dependencies(node)?;
    if nodes.is_null() {
        return count.put(found.len());
    }
    let slots = count.get()?;
    for index in 0..slots {
        nodes.put_at(index, found.get(index).copied().unwrap_or(0))?;
        edges.map_or(Ok(()), |edges| edges.put_at(index, 0))?;
    }
    count.put(slots.min(found.len()))
}
