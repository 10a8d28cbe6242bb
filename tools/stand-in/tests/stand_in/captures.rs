//! Captures, graphs and user objects.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use cudasim_api::CaptureMode::{self, Global, Relaxed, ThreadLocal};
use cudasim_api::{CaptureStatus, Error, Graph, GraphExec, Stream, UserObject};

use crate::harness::{Gpu, PAGE, passes, twins};

fn capturing(gpu: &Gpu, mode: CaptureMode) -> Stream {
    let stream = gpu.stream_create().unwrap();
    gpu.begin_capture(stream, mode).unwrap();
    stream
}

fn executable(gpu: &Gpu, stream: Stream) -> GraphExec {
    let graph = gpu.end_capture(stream).unwrap();
    let executable = gpu.graph_instantiate(graph).unwrap();
    gpu.graph_destroy(graph).unwrap();
    executable
}

#[test]
fn unsafe_calls_invalidate_by_the_two_modes() {
    passes(|gpu| {
        let context = gpu.current().unwrap();
        for (capture_mode, thread_mode, is_own_thread, is_harmed) in [
            (Global, Global, true, true),
            (Global, Global, false, true),
            (Global, ThreadLocal, true, true),
            (Global, ThreadLocal, false, false),
            (Global, Relaxed, true, false),
            (ThreadLocal, Global, true, true),
            (ThreadLocal, Global, false, false),
            (Relaxed, Global, true, false),
        ] {
            let stream = capturing(gpu, capture_mode);
            let allocate = || {
                gpu.set_current(context).unwrap();
                gpu.exchange_capture_mode(thread_mode).unwrap();
                gpu.pages(1);
                assert_eq!(gpu.capture_status(stream), Ok(CaptureStatus::Active));
                gpu.mem_alloc(64)
            };
            let result = if is_own_thread {
                allocate()
            } else {
                std::thread::scope(|scope| scope.spawn(allocate).join().unwrap())
            };
            assert_eq!(result.err(), is_harmed.then_some(Error::CAPTURE_UNSUPPORTED));
            assert_eq!(
                gpu.end_capture(stream).err(),
                is_harmed.then_some(Error::CAPTURE_INVALIDATED)
            );
        }
    });
}

#[test]
fn some_calls_invalidate_in_every_mode() {
    passes(|gpu| {
        let [outside, inside] = [(); 2].map(|()| gpu.event_create().unwrap());
        gpu.event_record(outside, Stream::NULL).unwrap();
        gpu.exchange_capture_mode(Relaxed).unwrap();
        let calls: [&dyn Fn(Stream) -> Option<Error>; 7] = [
            &|stream| gpu.stream_query(stream).err(),
            &|stream| gpu.stream_synchronize(stream).err(),
            &|stream| gpu.stream_id(stream).err(),
            &|stream| gpu.stream_context(stream).err(),
            &|stream| gpu.stream_wait_event(stream, outside).err(),
            &|_| gpu.event_query(inside).err(),
            &|_| gpu.synchronize().err(),
        ];
        for call in calls {
            let stream = capturing(gpu, Relaxed);
            gpu.event_record(inside, stream).unwrap();
            assert!(call(stream).is_some());
            assert_eq!(gpu.capture_status(stream), Ok(CaptureStatus::Invalidated));
            assert_eq!(gpu.sim.write(stream, 0, 0), Err(Error::CAPTURE_INVALIDATED));
            assert_eq!(gpu.end_capture(stream), Err(Error::CAPTURE_INVALIDATED));
        }
        assert_eq!(gpu.sim.counts().invalidated_captures, 7);
    });
}

#[test]
fn the_legacy_stream_can_be_probed_but_not_used_while_a_blocking_stream_captures() {
    passes(|gpu| {
        let stream = gpu.stream_create_blocking().unwrap();
        gpu.begin_capture(stream, Relaxed).unwrap();
        assert_eq!(gpu.capture_status(Stream::NULL), Err(Error::CAPTURE_IMPLICIT));
        assert_eq!(gpu.capture_status(stream), Ok(CaptureStatus::Active));
        assert_eq!(gpu.sim.write(Stream::NULL, 0, 0), Err(Error::CAPTURE_IMPLICIT));
        assert_eq!(gpu.capture_status(stream), Ok(CaptureStatus::Invalidated));
    });
}

#[test]
fn a_fork_must_be_joined() {
    passes(|gpu| {
        let (stream, branch) = (capturing(gpu, Global), gpu.stream_create().unwrap());
        gpu.stream_wait_stream(branch, stream).unwrap();
        gpu.stream_wait_stream(stream, branch).unwrap();
        gpu.sim.write(branch, 0, 0).unwrap();
        assert_eq!(gpu.end_capture(stream), Err(Error(904)));
        assert_eq!(gpu.capture_status(branch), Ok(CaptureStatus::None));
    });
}

#[test]
fn branches_race_at_launch() {
    twins("race", |gpu, careful| {
        let block = gpu.mem_alloc(64).unwrap();
        let (stream, branch) = (capturing(gpu, Global), gpu.stream_create().unwrap());
        gpu.memset_async(block, 1, 64, stream).unwrap();
        gpu.stream_wait_stream(branch, stream).unwrap();
        gpu.memset_async(block, 2, if careful { 32 } else { 33 }, branch).unwrap();
        gpu.memset_async(block + 32, 2, 32, stream).unwrap();
        gpu.stream_wait_stream(stream, branch).unwrap();
        let executable = executable(gpu, stream);
        gpu.sim.expect(stream, block, 64, 0xdb).unwrap();
        gpu.graph_launch(executable, stream).unwrap();
        gpu.graph_launch(executable, branch).unwrap();
        gpu.sim.expect(branch, block, 64, 2).unwrap();
    });
}

#[test]
fn a_launch_uses_the_captured_addresses() {
    twins("not mapped", |gpu, careful| {
        let (base, stream) = (gpu.pages(1), capturing(gpu, Global));
        gpu.sim.read(stream, base, PAGE).unwrap();
        let executable = executable(gpu, stream);
        if !careful {
            gpu.mem_unmap(base, PAGE).unwrap();
        }
        gpu.graph_launch(executable, stream).unwrap();
    });
}

#[test]
fn a_user_object_outlives_graph_clone_executable_and_launch() {
    static DESTROYED: AtomicU32 = AtomicU32::new(0);
    extern "C" fn destroy(_: *mut c_void) {
        DESTROYED.fetch_add(1, SeqCst);
    }
    passes(|gpu| {
        let destroyed = || {
            gpu.sim.wait_callbacks();
            DESTROYED.load(SeqCst)
        };
        let (base, stream) = (gpu.pages(1), capturing(gpu, Global));
        let (mut status, mut graph, mut object) = (0, Graph::NULL, UserObject::NULL);
        // SAFETY: each pointer is to a local, or null where that is allowed.
        unsafe {
            (gpu.raw.cuStreamGetCaptureInfo_v2)(
                stream,
                &mut status,
                null_mut(),
                &mut graph,
                null_mut(),
                null_mut(),
            );
            (gpu.raw.cuUserObjectCreate)(&mut object, null_mut(), destroy, 1, 1);
            assert_eq!((gpu.raw.cuGraphRetainUserObject)(graph, object, 1, 1), 0);
        }
        gpu.sim.write(stream, base, PAGE).unwrap();
        assert_eq!(gpu.end_capture(stream), Ok(graph));
        let clone = gpu.graph_clone(graph).unwrap();
        gpu.graph_destroy(graph).unwrap();
        let executable = gpu.graph_instantiate(clone).unwrap();
        gpu.graph_destroy(clone).unwrap();
        gpu.graph_launch(executable, stream).unwrap();
        gpu.graph_exec_destroy(executable).unwrap();
        assert_eq!((destroyed(), gpu.sim.counts().user_objects), (0, 1));
        gpu.sim.finish_all();
        assert_eq!((destroyed(), gpu.sim.counts().user_objects), (1, 0));
        gpu.mem_unmap(base, PAGE).unwrap();
    });
}
