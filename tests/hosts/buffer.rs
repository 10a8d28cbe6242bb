//! The Rust buffer, as a program that depends on the crate sees it. One test runs in each process.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, LaunchArgs, PushKernelArg};
use vmmpool::{Buffer, Heap, Import, Kind, stats};

const MIB: usize = 1 << 20;

fn streams() -> [Arc<CudaStream>; 3] {
    let context = CudaContext::new(0).unwrap();
    [(); 3].map(|()| context.new_stream().unwrap())
}

/// With room for one such block, each gets the last one's memory, and a lost order is a race.
fn only_block(stream: &Arc<CudaStream>) -> Buffer<u8> {
    vmmpool::set_limit(0, Some(8 * MIB)).unwrap();
    Buffer::zeroed(stream, 8 * MIB).unwrap()
}

fn read(stream: &Arc<CudaStream>, buffer: &Buffer<u8>) {
    let mut copy = stream.alloc_zeros(buffer.len()).unwrap();
    stream.memcpy_dtod(buffer, &mut copy).unwrap();
    std::mem::forget(copy);
}

#[test]
fn values_go_in_and_out_and_views_work() {
    let [stream, ..] = streams();
    let mut buffer = Buffer::from_slice(&stream, &[1u32, 2, 3, 4]).unwrap();
    stream.memset_zeros(&mut buffer.as_view_mut().slice_mut(1..3)).unwrap();
    assert_eq!(stream.clone_dtoh(&buffer).unwrap(), [1, 0, 0, 4]);
    assert_eq!(stream.clone_dtoh(&buffer.slice(3..)).unwrap(), [4]);
    assert_eq!(stats(0).unwrap().requested_bytes, 16);

    drop(buffer);
    assert_eq!(stream.clone_dtoh(&Buffer::<u32>::zeroed(&stream, 4).unwrap()).unwrap(), [0; 4]);
    assert!(Buffer::<u32>::zeroed(&stream, 0).unwrap().is_empty());
    vmmpool::trim(0, 0).unwrap();
    assert_eq!(stats(0).unwrap().held_bytes, 0);
}

#[test]
fn another_process_imports_each_kind_that_can_be_exported() {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};
    let [stream, ..] = streams();
    if std::env::var_os("IMPORTER").is_some() {
        let mut handle = Vec::new();
        std::io::stdin().read_to_end(&mut handle).unwrap();
        // SAFETY: the exporter has written the values, and waits for this process.
        let mut imported = unsafe { Import::<u32>::new(&stream, &handle) }.unwrap();
        assert_eq!(stream.clone_dtoh(&imported).unwrap(), [1, 2, 3]);
        stream.memset_zeros(&mut imported.as_view_mut().slice_mut(1..2)).unwrap();
        return imported.close().unwrap();
    }
    for kind in [Kind::Device, Kind::Fixed, Kind::Network] {
        // SAFETY: every value is written next.
        let mut buffer = unsafe { Buffer::<u32>::uninit(&stream, 3, kind) }.unwrap();
        stream.memcpy_htod(&[1, 2, 3], &mut buffer).unwrap();
        stream.synchronize().unwrap();
        let mut importer = Command::new(std::env::current_exe().unwrap());
        importer.args(std::env::args().skip(1)).env("IMPORTER", "1").stdin(Stdio::piped());
        let mut importer = importer.spawn().unwrap();
        importer.stdin.take().unwrap().write_all(&buffer.export().unwrap()).unwrap();
        assert!(importer.wait().unwrap().success());
        assert_eq!(stream.clone_dtoh(&buffer).unwrap(), [1, 0, 3]);
    }
}

#[test]
fn an_import_keeps_a_dropped_buffers_memory_until_it_is_dropped_and_a_refused_one_keeps_none() {
    let [stream, ..] = streams();
    let buffer = Buffer::from_slice(&stream, &[7u8; 3]).unwrap();
    let handle = buffer.export().unwrap();
    // SAFETY: all work is on one stream.
    let import = |handle: &[u8]| unsafe { Import::<u8>::new(&stream, handle) };
    // SAFETY: as above.
    let ragged = unsafe { Import::<u16>::new(&stream, &handle) };
    assert!(ragged.unwrap_err().to_string().contains("3 bytes"));
    assert!(import(&handle[..100]).unwrap_err().to_string().contains("100 bytes"));
    let imported = import(&handle).unwrap();
    drop(buffer);
    assert_eq!(import(&handle).unwrap_err().status(), vmmpool::POOL_ERROR_SHARING);
    vmmpool::trim(0, 0).unwrap();
    assert!(stats(0).unwrap().held_bytes > 0);
    assert_eq!(stream.clone_dtoh(&imported).unwrap(), [7; 3]);
    drop(imported);
    vmmpool::trim(0, 0).unwrap();
    assert_eq!(stats(0).unwrap().held_bytes, 0);
    let empty = Buffer::<u8>::zeroed(&stream, 0).unwrap();
    assert!(import(&empty.export().unwrap()).unwrap().is_empty());
}

#[test]
fn heaps_and_devices_sleep_and_wake() {
    let [stream, ..] = streams();
    let (weights, options) = (Heap::get(0, "weights").unwrap(), vmmpool::SleepOptions::default());
    let kept = Buffer::from_slice_in(&stream, &[1u8, 2, 3], &weights).unwrap();
    let lost = Buffer::from_slice(&stream, &[4u8]).unwrap();
    // SAFETY: no buffer is used before the wake, and any byte is a `u8`.
    unsafe {
        weights.sleep(options.keep_buffer()).unwrap();
        assert_eq!(stats(0).unwrap().sleeping_bytes, 512);
        vmmpool::sleep(Some(0), options.discard()).unwrap();
    }
    vmmpool::set_limit(0, Some(0)).unwrap();
    assert_eq!(weights.wake().unwrap_err().status(), vmmpool::POOL_ERROR_OUT_OF_MEMORY);
    vmmpool::set_limit(0, None).unwrap();
    weights.wake().unwrap();
    assert_eq!(stream.clone_dtoh(&kept).unwrap(), [1, 2, 3]);
    vmmpool::wake(None).unwrap();
    assert_ne!(stream.clone_dtoh(&lost).unwrap(), [4]);
}

#[test]
fn failures_are_errors_with_the_pools_message() {
    let [stream, ..] = streams();
    let overflow = Buffer::<u64>::zeroed(&stream, usize::MAX / 8 + 2).unwrap_err();
    assert_eq!(overflow.status(), vmmpool::POOL_ERROR_OUT_OF_MEMORY);
    let _held = only_block(&stream);
    assert!(Buffer::<u8>::zeroed(&stream, MIB).unwrap_err().to_string().contains("limit"));
    vmmpool::set_limit(0, None).unwrap();
    Buffer::<u8>::zeroed(&stream, MIB).unwrap();
    assert_eq!(stats(usize::MAX).unwrap_err().status(), vmmpool::POOL_ERROR_NO_DEVICE);
}

#[test]
fn a_drop_waits_for_a_use_on_another_stream() {
    let [a, b, _] = streams();
    read(&b, &only_block(&a));
    b.memset_zeros(&mut only_block(&a)).unwrap();
    only_block(&a);
}

#[test]
fn a_first_use_on_another_stream_waits_for_the_last_owner() {
    let [a, b, _] = streams();
    drop(only_block(&a));
    // SAFETY: it is written before it is read.
    let mut buffer = unsafe { Buffer::<u8>::uninit(&a, 8 * MIB, Kind::Device) }.unwrap();
    b.memset_zeros(&mut buffer).unwrap();
}

#[test]
fn a_recorded_stream_is_waited_for_and_kept_alive() {
    let [a, b, c] = streams();
    let mut buffer = only_block(&a);
    buffer.record_stream(&b).unwrap();
    read(&b, &buffer);
    read(&c, &buffer);
    drop((b, buffer));
    only_block(&a);
}

#[test]
fn a_per_thread_buffer_can_be_dropped_on_another_thread() {
    let stream = CudaContext::new(0).unwrap().per_thread_stream();
    let buffer = only_block(&stream);
    std::thread::spawn(move || {
        drop(buffer);
        only_block(&stream);
    })
    .join()
    .unwrap();
}

#[test]
fn a_default_stream_is_its_contexts_and_the_buffer_keeps_both() {
    let (first, second) = (CudaContext::new(0).unwrap(), CudaContext::new(1).unwrap());
    first.bind_to_thread().unwrap();
    let buffer = Buffer::<u8>::zeroed(&second.default_stream(), MIB).unwrap();
    assert_eq!((stats(0).unwrap().used_bytes, stats(1).unwrap().used_bytes), (0, MIB as u64));
    vmmpool::enable_peer(1, 0).unwrap();
    drop(second);
    first.bind_to_thread().unwrap();
    drop(buffer);
    assert_eq!(stats(1).unwrap().used_bytes, 0);
}

#[test]
fn the_managed_kind_is_readable_by_the_host() {
    let [stream, ..] = streams();
    // SAFETY: it is written before it is read.
    let mut buffer = unsafe { Buffer::<u8>::uninit(&stream, 1, Kind::Managed) }.unwrap();
    stream.memcpy_htod(&[7], &mut buffer).unwrap();
    stream.synchronize().unwrap();
    // SAFETY: the block is live, managed and idle.
    assert_eq!(unsafe { *(buffer.device_ptr(&stream).0 as *const u8) }, 7);
}

fn assert_refused<T: std::fmt::Debug>(result: Result<T, vmmpool::Error>, word: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.status(), vmmpool::POOL_ERROR_INVALID_ARGUMENT);
    assert!(error.to_string().contains(word), "{error}");
}

#[test]
fn a_name_finds_one_heap_on_each_device_and_outlives_the_value() {
    Heap::get(0, "cache").unwrap().set_limit(Some(64 * MIB)).unwrap();
    let [cache, other] = [0, 1].map(|device| Heap::get(device, "cache").unwrap());
    assert_eq!(cache.stats().unwrap().limit_bytes, 64 * MIB as u64);
    assert_eq!((other.name(), other.device()), ("cache", 1));
    assert_ne!(cache, other);
    assert_eq!(cache, Heap::get(0, "cache").unwrap());
}

#[test]
fn a_heap_counts_and_limits_its_own_buffers() {
    let [stream, ..] = streams();
    let cache = Heap::get(0, "cache").unwrap();
    let inside = Buffer::from_slice_in(&stream, &[1u32, 2], &cache).unwrap();
    let _outside = Buffer::<u8>::zeroed(&stream, 100).unwrap();
    assert_eq!(stream.clone_dtoh(&inside).unwrap(), [1, 2]);
    assert_eq!(
        (cache.stats().unwrap().requested_bytes, stats(0).unwrap().requested_bytes),
        (8, 108)
    );

    cache.set_limit(Some(64 * MIB)).unwrap();
    let error = Buffer::<u8>::zeroed_in(&stream, 65 * MIB, &cache).unwrap_err();
    assert_eq!(error.status(), vmmpool::POOL_ERROR_OUT_OF_MEMORY);
    assert!(error.to_string().contains("cache"), "{error}");
    cache.set_limit(None).unwrap();
    // SAFETY: it is never read.
    unsafe { Buffer::<u8>::uninit_in(&stream, 65 * MIB, Kind::Fixed, &cache) }.unwrap();
    assert_eq!(cache.stats().unwrap().total_allocations, 2);
}

#[test]
fn a_released_heap_is_refused_and_its_buffers_live_on() {
    let [stream, ..] = streams();
    let stale = Heap::get(0, "cache").unwrap();
    let kept = Buffer::from_slice_in(&stream, &[7u8], &stale).unwrap();
    stale.clone().release().unwrap();
    assert_refused(stale.stats(), "heap");
    assert_refused(stale.set_limit(None), "heap");
    assert_refused(Buffer::<u8>::zeroed_in(&stream, 1, &stale), "heap");
    assert_refused(stale.release(), "heap");
    assert_refused(Heap::get(0, "default").unwrap().release(), "default");
    assert_eq!(stream.clone_dtoh(&kept).unwrap(), [7]);
}

#[test]
fn a_heap_refuses_every_stream_of_another_device() {
    let (context, other) = (CudaContext::new(0).unwrap(), Heap::get(1, "cache").unwrap());
    for stream in [context.new_stream().unwrap(), context.default_stream()] {
        assert_refused(Buffer::<u8>::zeroed_in(&stream, 1, &other), "device");
    }
    assert_eq!(Heap::get(usize::MAX, "cache").unwrap_err().status(), vmmpool::POOL_ERROR_NO_DEVICE);
}

#[test]
fn bad_names_are_refused() {
    for name in ["", &"x".repeat(64), "a\nb", "a\0b"] {
        assert_refused(Heap::get(0, name), "name");
    }
}

#[allow(dead_code)]
fn kernels_take_buffers<'a>(
    launch: &mut LaunchArgs<'a>,
    x: &'a Buffer<f32>,
    y: &'a mut Buffer<f32>,
) {
    launch.arg(x).arg(y);
}

#[test]
fn the_graphs_of_a_graph_heap_share_its_memory() {
    use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
    let [stream, ..] = streams();
    // SAFETY: all work is on one stream, and no buffer outlives its capture.
    let shared = unsafe {
        stream.context().disable_event_tracking();
        Heap::for_graphs(0).unwrap()
    };
    let graphs = [(); 3].map(|()| {
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        drop(Buffer::<u8>::zeroed_in(&stream, 64 * MIB, &shared).unwrap());
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        stream.end_capture(flags).unwrap().unwrap()
    });
    assert_eq!(shared.stats().unwrap().held_bytes / (64 * MIB as u64), 1);
    shared.clone().release().unwrap();
    let refusal = shared.stats().unwrap_err().to_string();
    assert!(refusal.contains(shared.name()), "{refusal}");
    vmmpool::trim(0, 0).unwrap();
    graphs.iter().for_each(|graph| graph.launch().unwrap());
}

#[test]
fn queries_peaks_and_a_large_snapshot_follow_the_buffers() {
    let [stream, ..] = streams();
    let buffers: Vec<_> = (0..300).map(|_| Buffer::<u8>::zeroed(&stream, 1000).unwrap()).collect();
    let address = buffers[299].device_ptr(&stream).0;
    let block = vmmpool::query(address + 999).unwrap().unwrap();
    assert_eq!((block.address, block.requested_bytes), (address, 1000));
    assert!(vmmpool::owns(address).unwrap() && !vmmpool::owns(0).unwrap());
    let json = vmmpool::snapshot(None).unwrap();
    assert!(json.len() > 1 << 15 && json.trim_end().ends_with('}'));
    assert!(json.contains(&address.to_string()) && json.contains(vmmpool::version()));
    assert!(!vmmpool::snapshot(Some(1)).unwrap().contains(&address.to_string()));

    buffers.into_iter().for_each(Buffer::free);
    vmmpool::reset_peaks(0).unwrap();
    assert!(vmmpool::query(address).unwrap().is_none());
    assert_eq!(stats(0).unwrap().peak_used_bytes, 0);
}

#[test]
fn a_registration_is_taken_back_once() {
    let [stream, ..] = streams();
    // SAFETY: the stream outlives the registration, and is not captured.
    unsafe { vmmpool::register_stream(&stream) }.unwrap();
    vmmpool::unregister_stream(&stream).unwrap();
    let refusal = vmmpool::unregister_stream(&stream).unwrap_err();
    assert_eq!(refusal.status(), vmmpool::POOL_ERROR_INVALID_ARGUMENT);
}

#[test]
fn the_callback_makes_room_and_may_panic() {
    use std::sync::Mutex;
    static CALLS: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());
    let [stream, ..] = streams();
    let spare = Mutex::new(Some(only_block(&stream)));
    vmmpool::set_oom_callback(Some(Box::new(move |device, bytes| {
        CALLS.lock().unwrap().push((device, bytes));
        spare.lock().unwrap().take().expect("nothing is left to free").free();
        true
    })))
    .unwrap();
    let _kept = only_block(&stream);
    let refusal = || Buffer::<u8>::zeroed(&stream, 4 * MIB).unwrap_err().status();
    assert_eq!(refusal(), vmmpool::POOL_ERROR_OUT_OF_MEMORY);
    vmmpool::set_oom_callback(None).unwrap();
    assert_eq!(refusal(), vmmpool::POOL_ERROR_OUT_OF_MEMORY);
    assert_eq!(*CALLS.lock().unwrap(), [(0, 8 * MIB), (0, 4 * MIB)]);
}
