//! Order and completion: streams, events and host functions.

use std::sync::mpsc;

use cudasim_api::{Context, Error, Stream};

use crate::harness::{passes, stops, twins};

#[test]
fn work_and_its_event_complete_after_the_latency() {
    passes(|gpu| {
        gpu.sim.set("latency", 10);
        let (stream, event) = (gpu.stream_create().unwrap(), gpu.event_create().unwrap());
        assert_eq!(gpu.event_query(event), Ok(true));
        gpu.sim.write(stream, 0, 0).unwrap();
        gpu.sim.advance(9);
        gpu.event_record(event, stream).unwrap();
        assert_eq!(gpu.event_query(event), Ok(false));
        gpu.sim.advance(1);
        assert_eq!(gpu.event_query(event), Ok(true));
    });
}

#[test]
fn a_wait_holds_a_fast_stream_behind_a_slow_one() {
    passes(|gpu| {
        let [slow, fast] = [(); 2].map(|()| gpu.stream_create().unwrap());
        gpu.sim.stream_latency(fast, 0).unwrap();
        gpu.sim.write(slow, 0, 0).unwrap();
        gpu.sim.write(fast, 0, 0).unwrap();
        assert_eq!(gpu.stream_query(fast), Ok(true));
        gpu.stream_wait_stream(fast, slow).unwrap();
        gpu.sim.advance(u64::MAX);
        assert_eq!(gpu.stream_query(fast), Ok(false));
        gpu.sim.finish(slow).unwrap();
        assert_eq!(gpu.stream_query(fast), Ok(true));
    });
}

#[test]
fn finished_work_orders_nothing_until_the_host_has_seen_it() {
    twins("race", |gpu, careful| {
        let [first, second] = [(); 2].map(|()| gpu.stream_create().unwrap());
        let block = gpu.mem_alloc(64).unwrap();
        gpu.sim.write(first, block, 64).unwrap();
        gpu.sim.finish_all();
        if careful {
            assert_eq!(gpu.stream_query(first), Ok(true));
        }
        gpu.sim.read(second, block + 63, 1).unwrap();
    });
}

#[test]
fn a_wait_keeps_the_snapshot_it_was_given() {
    twins("race", |gpu, careful| {
        let [first, second] = [(); 2].map(|()| gpu.stream_create().unwrap());
        let (block, event) = (gpu.mem_alloc(64).unwrap(), gpu.event_create().unwrap());
        gpu.sim.write(first, block, 32).unwrap();
        gpu.event_record(event, first).unwrap();
        gpu.stream_wait_event(second, event).unwrap();
        gpu.sim.write(first, block + 32, 32).unwrap();
        gpu.event_record(event, first).unwrap();
        gpu.sim.write(second, block, if careful { 32 } else { 33 }).unwrap();
    });
}

#[test]
fn the_legacy_stream_orders_with_blocking_streams_only() {
    twins("race", |gpu, blocking| {
        let create = || {
            if blocking { gpu.stream_create_blocking() } else { gpu.stream_create() }
        };
        let [first, second] = [(); 2].map(|()| create().unwrap());
        let block = gpu.mem_alloc(64).unwrap();
        gpu.sim.write(first, block, 64).unwrap();
        gpu.stream_destroy(first).unwrap();
        gpu.event_record(gpu.event_create().unwrap(), Stream::LEGACY).unwrap();
        gpu.sim.write(second, block, 64).unwrap();
    });
}

#[test]
fn each_thread_has_its_own_default_stream() {
    twins("race", |gpu, careful| {
        let (block, context) = (gpu.mem_alloc(64).unwrap(), gpu.current().unwrap());
        gpu.sim.write(Stream::PER_THREAD, block, 64).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert_eq!(gpu.stream_id(Stream::PER_THREAD), Err(Error::INVALID_CONTEXT));
                gpu.set_current(context).unwrap();
                gpu.sim
                    .write(if careful { Stream::NULL } else { Stream::PER_THREAD }, block, 64)
                    .unwrap();
            });
        });
    });
}

#[test]
fn a_handle_comes_back_at_once_as_another_stream() {
    twins("race", |gpu, careful| {
        let (old, block) = (gpu.stream_create().unwrap(), gpu.mem_alloc(64).unwrap());
        let id = gpu.stream_id(old).unwrap();
        gpu.sim.write(old, block, 64).unwrap();
        gpu.stream_destroy(old).unwrap();
        for _ in 0..1000 {
            gpu.stream_destroy(gpu.stream_create().unwrap()).unwrap();
        }
        assert_eq!(gpu.stream_create(), Ok(old));
        assert_ne!(gpu.stream_id(old), Ok(id));
        if careful {
            gpu.synchronize().unwrap();
        }
        gpu.sim.write(old, block, 64).unwrap();
    });
}

#[test]
fn destroyed_handles_are_not_to_be_used() {
    stops("was destroyed", |gpu| {
        let stream = gpu.stream_create().unwrap();
        gpu.stream_destroy(stream).unwrap();
        _ = gpu.stream_query(stream);
    });
    stops("was destroyed", |gpu| {
        let event = gpu.event_create().unwrap();
        gpu.event_destroy(event).unwrap();
        gpu.event_create().unwrap();
        _ = gpu.event_query(event);
    });
}

#[test]
fn an_event_needs_its_context() {
    stops("another context", |gpu| {
        let event = gpu.event_create().unwrap();
        gpu.use_device(1).unwrap();
        _ = gpu.event_record(event, Stream::NULL);
    });
    passes(|gpu| {
        let event = gpu.event_create().unwrap();
        gpu.set_current(Context::NULL).unwrap();
        assert_eq!(gpu.event_query(event), Err(Error::INVALID_CONTEXT));
        gpu.pages(1);
    });
}

#[test]
fn a_host_function_holds_up_its_stream_but_not_the_driver() {
    passes(|gpu| {
        let stream = gpu.stream_create().unwrap();
        let ((open, gate), (tell, news)) = (mpsc::channel(), mpsc::channel());
        gpu.sim.write(stream, 0, 0).unwrap();
        gpu.launch_host_fn(stream, move || {
            tell.send(()).unwrap();
            gate.recv().unwrap()
        })
        .unwrap();
        gpu.sim.wait_callbacks();
        assert!(news.try_recv().is_err());
        std::thread::scope(|scope| {
            scope.spawn(|| gpu.stream_synchronize(stream).unwrap());
            news.recv().unwrap();
            assert_eq!(gpu.stream_query(stream), Ok(false));
            open.send(()).unwrap();
        });
        assert_eq!(gpu.stream_query(stream), Ok(true));
    });
}

#[test]
fn a_host_function_may_not_call_the_driver() {
    stops("may not call CUDA", |gpu| {
        let cuda = (**gpu).clone();
        gpu.launch_host_fn(Stream::NULL, move || _ = cuda.current()).unwrap();
        gpu.synchronize().unwrap();
    });
}
