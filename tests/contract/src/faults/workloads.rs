//! What the pool is doing when a call fails. Between them they reach every driver function.

use super::Caller;
use crate::support::api::Outcome;
use crate::support::*;

/// Grows, makes a view, waits, captures and trims.
pub fn everyday(caller: &Caller) {
    let (rig, pool) = (caller.rig, &caller.rig.pool);
    let [one, other, captured] = [(); 3].map(|()| rig.plain_stream());
    let peer = rig.with_device(1, || rig.plain_stream());
    let registered = if rig.registered { vec![one, other, Stream::NULL] } else { vec![] };
    for &stream in &registered {
        caller.call(|| pool.register(stream));
    }

    // Grow, with a live block that must come through it all.
    let small = caller.malloc(KIB, Stream::NULL);
    let [left, live, right] = [2 * PAGE, PAGE, 2 * PAGE].map(|size| caller.malloc(size, one));
    rig.mark(live, 1, one);
    caller.call(|| pool.enable_peer(0, 1));

    // Give the pages of two busy streams to a third.
    caller.free(left, one);
    rig.order(other, one);
    rig.write(right, other);
    caller.free(right, other);
    let gathered = caller.malloc(5 * PAGE, Stream::NULL);

    // Block the host on a recorded stream.
    rig.order(peer, Stream::NULL);
    rig.read(gathered, peer);
    caller.call(|| pool.record_stream(gathered.address, peer));
    caller.free(gathered, Stream::NULL);
    let sync = caller.call(|| rig.try_malloc_ex(3 * PAGE, one, rig.options().sync()));
    rig.write(sync, captured);

    let (replay, ()) = rig.capture(captured, || {
        rig.read(sync, captured);
        caller.free(sync, captured);
        caller.free(caller.malloc(PAGE, captured), captured);
    });
    caller.free(caller.malloc(PAGE, other), other);
    caller.call(|| pool.trim(0, 0));
    rig.launch(replay, captured);
    rig.discard(replay);

    rig.expect(live, 1, one);
    rig.order(peer, one);
    rig.read(live, peer);
    caller.free(live, peer);
    for &stream in &registered {
        caller.call(|| pool.unregister(stream));
    }
    caller.call(|| pool.free_sync(small.address));
    rig.sim.wait_callbacks();
    caller.call(|| pool.set_limit(0, PAGE));
}

/// Passes stream-bound memory, which a side stream and a peer still read, to another stream.
pub fn stream_bound(caller: &Caller) {
    let (rig, pool) = (caller.rig, &caller.rig.pool);
    let ([home, other], side) = (rig.streams(), rig.plain_stream());
    let peer = rig.with_device(1, || rig.plain_stream());
    caller.call(|| pool.enable_peer(0, 1));
    for stream in [home, other] {
        let block = caller.call(|| rig.try_malloc_ex(5 * PAGE, stream, rig.options().bound()));
        rig.write(block, stream);
        for reader in [side, peer] {
            rig.order(reader, stream);
            rig.read(block, reader);
        }
        caller.free(block, stream);
    }
    caller.call(|| pool.trim(0, 0));
}

/// Strands memory in large pages on a full device, so that they are traded. Some are taken back.
pub fn trading(caller: &Caller) {
    let (rig, stream) = (caller.rig, caller.rig.stream());
    caller.free(caller.malloc(8 * PAGE, stream), stream);
    let pairs = [(); 4].map(|()| [PAGE; 2].map(|size| caller.malloc(size, stream)));
    for [gap, live] in pairs {
        rig.mark(live, 1, stream);
        caller.free(gap, stream);
    }
    caller.call(|| rig.pool.set_limit(0, 10 * PAGE));
    caller.free(caller.malloc(PAGE + SMALL_PAGE, stream), stream);
    for [_, live] in pairs {
        rig.expect(live, 1, stream);
        caller.free(live, stream);
    }
    assert!(caller.fault.is_some() || rig.stats().pending_bytes > 0, "nothing is being traded");
    caller.free(caller.malloc(2 * PAGE, stream), stream);
    rig.settle();
    caller.free(caller.malloc(5 * PAGE, stream), stream);
}

/// Passes memory between heaps on one stream and behind a wait, then limits and releases them.
pub fn heaps(caller: &Caller) {
    let (rig, pool) = (caller.rig, &caller.rig.pool);
    let ([one, other], [first, second]) = (rig.streams(), rig.heaps(["first", "second"]));
    let malloc = |heap, size, stream| {
        let block = caller.call(|| rig.try_malloc_in(heap, size, stream));
        rig.write(block, stream);
        block
    };
    let live = malloc(first, PAGE, one);
    rig.mark(live, 1, one);
    caller.free(malloc(first, 4 * PAGE, one), one);
    caller.free(malloc(second, 4 * PAGE, one), one);
    caller.free(malloc(0, 5 * PAGE, other), other);
    rig.settle();
    caller.free(malloc(second, KIB, one), one);
    caller.call(|| pool.heap_set_limit(second, 0));
    caller.call(|| pool.heap_release(first));
    rig.expect(live, 1, one);
    caller.free(live, one);
}

/// Captures two graphs in one heap, the second in a view of the first one's holes, and releases it.
pub fn graph_heap(caller: &Caller) {
    let (rig, pool) = (caller.rig, &caller.rig.pool);
    let ([stream, side], eager) = ([(); 2].map(|()| rig.plain_stream()), rig.stream());
    let heap = caller.call(|| pool.graph_heap_create(0));
    let malloc = |size, stream| {
        let block = caller.call(|| rig.try_malloc_in(heap, size, stream));
        rig.write(block, stream);
        block
    };
    let input = malloc(PAGE, eager);
    rig.mark(input, 1, eager);
    rig.order(stream, eager);
    let (first, output) = rig.capture(stream, || {
        let [left, output, right] = [(); 3].map(|()| malloc(PAGE, stream));
        rig.order(side, stream);
        rig.read(left, side);
        caller.call(|| pool.record_stream(left.address, side));
        caller.free(left, stream);
        caller.free(right, stream);
        rig.order(stream, side);
        output
    });
    let (second, ()) = rig.capture(stream, || {
        caller.free(malloc(3 * PAGE, stream), stream);
        rig.expect(input, 1, stream);
    });
    caller.free(malloc(PAGE, stream), stream);
    caller.free(input, stream);
    caller.call(|| pool.heap_release(heap));
    caller.free(output, stream);
    caller.call(|| pool.trim(0, 0));
    for replay in [first, second] {
        rig.launch(replay, stream);
        rig.discard(replay);
    }
    rig.settle();
    caller.free(caller.malloc(6 * PAGE, eager), eager);
}

/// Meets a foreign context, outgrows its reservation, pads a slab and survives a reset.
pub fn rare(caller: &Caller) {
    let (rig, pool) = (caller.rig, &caller.rig.pool);
    rig.cuda.context_create(0).unwrap();
    let foreign = rig.plain_stream();
    rig.cuda.pop_current().unwrap();
    caller.call(|| fails_with(rig.try_malloc(KIB, foreign), Status::INVALID_CONTEXT));

    let stream = rig.plain_stream();
    for pages in [1, 3] {
        caller.free(caller.malloc(pages * PAGE, stream), stream);
    }
    caller.call(|| pool.trim(0, 0));
    for _ in 0..2 {
        let aligned = Options::of(Kind::Fixed).aligned(MIB);
        caller.call(|| rig.try_malloc_ex(KIB, stream, aligned));
    }
    caller.malloc(PAGE, stream);

    rig.cuda.primary_reset(0).unwrap();
    rig.cuda.use_device(0).unwrap();
    let stream = rig.plain_stream();
    caller.free(caller.malloc(PAGE, stream), stream);

    // A context that is gone may be a primary one that was reset, and only a retain tells.
    let gone = rig.cuda.context_create(0).unwrap();
    on_new_thread(|| rig.cuda.context_destroy(gone).unwrap());
    caller.call(|| fails_with(rig.try_malloc(KIB, Stream::NULL), Status::INVALID_CONTEXT));
    rig.cuda.pop_current().unwrap();
}

/// What the pool calls only after another failure, or after losing a race.
pub const CLEANING_UP: &[&str] = &["cuGetErrorName", "cuUserObjectRelease", "cuEventDestroy"];

pub fn cleaning_up(caller: &Caller) {
    let (rig, sim) = (caller.rig, &caller.rig.sim);
    let stream = rig.plain_stream();
    let (replay, ()) = rig.capture(stream, || {
        caller.call(|| {
            sim.fail("cuGraphRetainUserObject", 1, 1, Error::UNKNOWN);
            let failure = api::refused(rig.try_malloc(PAGE, stream), Status::DRIVER);
            failure.says(&["cuGraphRetainUserObject", "999"]);
            Ok(())
        });
        rig.churn(PAGE, stream);
    });
    rig.launch(replay, stream);
    rig.discard(replay);

    // An event that one thread still waits on, when another sees it complete, is not used again.
    rig.churn(PAGE, stream);
    caller.call(|| {
        sim.hold("cuEventSynchronize", 1);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| rig.pool.trim(0, 0));
            assert!(sim.wait_held("cuEventSynchronize", PATIENCE));
            rig.settle();
            rig.trim();
            sim.release("cuEventSynchronize");
            waiter.join().unwrap()
        })
    });
}

/// Turns the failure that a call should end in into its success.
fn fails_with(outcome: Outcome<Block>, status: Status) -> Outcome {
    let failure = outcome.unwrap_err();
    if failure.status == status { Ok(()) } else { Err(failure) }
}

/// A replaced `cudaMalloc` misses, hits, and releases an idle allocation to make room.
pub fn replacing(caller: &Caller) {
    let rig = caller.rig;
    for size in [PAGE, PAGE, 16 * PAGE] {
        let address = caller.call(|| rig.pool.replacement_malloc(size));
        if !caller.call(|| rig.pool.replacement_free(address)) {
            rig.cuda.mem_free(address).unwrap();
        }
    }
}
