//! Fork, exit, reset and sticky errors.

use std::sync::OnceLock;

use cudasim_api::{Cuda, Error, Stream};

use crate::harness::{PAGE, assert_passed, passes, run};

#[test]
fn every_call_fails_in_a_forked_child() {
    passes(|gpu| {
        let mut status = -1;
        // SAFETY: the child only makes calls that fail before they take a lock.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let errors = [gpu.init().err(), gpu.current().err(), gpu.mem_alloc(8).err()];
                libc::_exit((errors != [Some(Error::NOT_INITIALIZED); 3]).into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
        gpu.mem_alloc(8).unwrap();
    });
}

#[test]
fn an_early_exit_handler_finds_the_driver_gone() {
    static CUDA: OnceLock<Cuda> = OnceLock::new();
    extern "C" fn at_exit() {
        assert_eq!(CUDA.get().unwrap().current(), Err(Error::DEINITIALIZED));
    }
    assert_passed(run(&[], |gpu| {
        CUDA.get_or_init(|| (**gpu).clone());
        // SAFETY: the handler lives as long as the program.
        unsafe { libc::atexit(at_exit) };
        gpu.use_device(0).unwrap();
    }));
}

#[test]
fn a_reset_keeps_the_handle_and_created_memory() {
    passes(|gpu| {
        let context = gpu.current().unwrap();
        let id = gpu.context_id(context).unwrap();
        let handle = gpu.mem_create(PAGE, 0).unwrap();
        gpu.sim.write(gpu.stream_create().unwrap(), gpu.mem_alloc(8).unwrap(), 8).unwrap();
        gpu.event_create().unwrap();
        gpu.primary_reset(0).unwrap();

        assert_eq!(gpu.current(), Ok(context));
        assert_eq!(gpu.context_id(context), Err(Error::CONTEXT_IS_DESTROYED));
        assert_eq!(gpu.stream_query(Stream::NULL), Err(Error::CONTEXT_IS_DESTROYED));
        let counts = gpu.sim.counts();
        assert_eq!((counts.held_bytes, counts.events, counts.streams), (PAGE as u64, 0, 0));
        assert_eq!(gpu.primary_retain(0), Ok(context));
        assert_ne!(gpu.context_id(context).unwrap(), id);
        gpu.mem_release(handle).unwrap();
    });
}

#[test]
fn a_created_context_is_not_the_primary() {
    passes(|gpu| {
        let (primary, created) = (gpu.current().unwrap(), gpu.context_create(0).unwrap());
        assert_ne!(primary, created);
        assert_eq!(gpu.stream_context(gpu.stream_create().unwrap()), Ok(created));
        gpu.mem_alloc(8).unwrap();
        gpu.context_destroy(created).unwrap();
        assert_eq!((gpu.current(), gpu.sim.counts().held_bytes), (Ok(primary), 0));
    });
}

#[test]
fn a_sticky_error_fails_every_call_but_its_own_name() {
    passes(|gpu| {
        let event = gpu.event_create().unwrap();
        gpu.sim.sticky_error(Some(Error::ILLEGAL_ADDRESS));
        assert_eq!(gpu.event_query(event), Err(Error::ILLEGAL_ADDRESS));
        assert_eq!(gpu.mem_create(PAGE, 0), Err(Error::ILLEGAL_ADDRESS));
        assert_eq!(gpu.error_name(Error::ILLEGAL_ADDRESS), "CUDA_ERROR_ILLEGAL_ADDRESS");
    });
}
