//! The Rust buffer, as a program that depends on the crate sees it. One test runs in each process.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, LaunchArgs, PushKernelArg};
use vmmpool::{Buffer, Kind, stats};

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

#[allow(dead_code)]
fn kernels_take_buffers<'a>(
    launch: &mut LaunchArgs<'a>,
    x: &'a Buffer<f32>,
    y: &'a mut Buffer<f32>,
) {
    launch.arg(x).arg(y);
}
