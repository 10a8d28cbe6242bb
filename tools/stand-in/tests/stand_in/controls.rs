//! Settings, faults and counts.

use std::time::Duration;

use cudasim_api::{Error, Stream};

use crate::harness::{MIB, PAGE, assert_passed, assert_stopped, passes, run, stops};

#[test]
fn settings_come_from_the_environment() {
    let variables = [
        ("CUDASIM_DEVICES", "3"),
        ("CUDASIM_CAPACITY", " 1.5 GiB"),
        ("CUDASIM_GRANULARITY", "64k"),
        ("CUDASIM_MAX_RESERVATION", "1G"),
        ("CUDASIM_PEER", "off"),
        ("CUDASIM_FAIL", "cuInit:1:999, cuMemAlloc_v2:2:2"),
    ];
    assert_passed(run(&variables, |gpu| {
        assert_eq!(gpu.device_count(), Err(Error::NOT_INITIALIZED));
        assert_eq!(gpu.init(), Err(Error::UNKNOWN));
        gpu.use_device(2).unwrap();
        assert_eq!(gpu.total_memory(2), Ok(3 << 29));
        assert_eq!(gpu.granularity(2), Ok(64 << 10));
        assert_eq!(gpu.can_access_peer(0, 1), Ok(false));
        assert_eq!([1 << 30, 2 << 30].map(|size| gpu.address_reserve(size).is_ok()), [true, false]);
        assert_eq!([(); 3].map(|()| gpu.mem_alloc(8).is_ok()), [true, false, true]);
    }));
    assert_passed(run(&[("CUDASIM_DEVICES", "0")], |gpu| {
        assert_eq!(gpu.init(), Err(Error::NO_DEVICE))
    }));
    assert_passed(run(&[("CUDASIM_VMM", "0")], |gpu| {
        gpu.init().unwrap();
        assert_eq!(gpu.device_attribute(0, 102), Ok(0));
        assert_eq!(gpu.mem_create(PAGE, 0), Err(Error::NOT_SUPPORTED));
    }));
}

#[test]
fn a_mistyped_name_or_value_is_not_ignored() {
    assert_stopped("CUDASIM_CAPACITY", run(&[("CUDASIM_CAPACITY", "lots")], |gpu| _ = gpu.init()));
    assert_stopped("CUDASIM_FAIL", run(&[("CUDASIM_FAIL", "cuMemMap")], |gpu| _ = gpu.init()));
    stops("no setting", |gpu| gpu.sim.set("lateny", 1));
    stops("no driver function", |gpu| _ = gpu.sim.calls("cuMemMop"));
    stops("after cuInit", |gpu| gpu.sim.set("devices", 1));
}

#[test]
fn the_nth_call_fails_and_does_nothing() {
    passes(|gpu| {
        gpu.sim.fail("cuMemCreate", 2, 2, Error(226));
        let errors = [(); 4].map(|()| gpu.mem_create(PAGE, 0).err());
        assert_eq!(errors, [None, Some(Error(226)), Some(Error(226)), None]);
        assert_eq!((gpu.sim.counts().handles, gpu.sim.counts().injected_failures), (2, 2));
        gpu.sim.fail("*", 1, 1, Error::UNKNOWN);
        assert_eq!(gpu.current(), Err(Error::UNKNOWN));
    });
}

#[test]
fn a_held_call_blocks_only_its_thread() {
    passes(|gpu| {
        gpu.sim.hold("cuMemMap", 1);
        assert!(!gpu.sim.wait_held("cuMemMap", Duration::ZERO));
        std::thread::scope(|scope| {
            scope.spawn(|| gpu.pages(1));
            assert!(gpu.sim.wait_held("cuMemMap", Duration::MAX));
            gpu.pages(1);
            assert_eq!(gpu.sim.counts().mappings, 1);
            gpu.sim.release("cuMemMap");
        });
        assert_eq!(gpu.sim.counts().mappings, 2);
    });
}

#[test]
fn counts_follow_the_cost_model() {
    passes(|gpu| {
        gpu.sim.reset_counts();
        let base = gpu.pages(3);
        gpu.mem_unmap(base, 2 * PAGE).unwrap();
        gpu.sim.write(Stream::NULL, 0, 0).unwrap();
        gpu.synchronize().unwrap();
        gpu.synchronize().unwrap();
        let counts = gpu.sim.counts();
        assert_eq!((counts.held_bytes, counts.peak_held_bytes), (PAGE as u64, 3 * PAGE as u64));
        assert_eq!((counts.calls, counts.memory_calls, gpu.sim.calls("cuMemMap")), (14, 12, 3));
        assert_eq!((counts.synchronizations, counts.stalls), (2, 1));
        let modelled = 3.0 * (10.0 + 77.072 + 38.74) + 2.0 * 36.0;
        assert!((counts.modelled_memory_us - modelled).abs() < 1e-6);
        assert_eq!(gpu.sim.device_counts(1).peak_held_bytes, 0);
        gpu.sim.reset_counts();
        assert_eq!((gpu.sim.counts().calls, gpu.sim.counts().peak_held_bytes), (0, PAGE as u64));
    });
}

#[test]
fn memory_calls_are_charged_by_size() {
    passes(|gpu| {
        let charged = |call: &str, microseconds: f64| {
            let found = gpu.sim.counts().modelled_memory_us;
            assert!((found - microseconds).abs() < 1e-6, "{call} cost {found}");
            gpu.sim.reset_counts();
        };
        let size = 1000 * MIB;
        let base = gpu.address_reserve(2 * size).unwrap();
        let handle = gpu.mem_create(size, 0).unwrap();
        charged("a create", 10.0);
        for address in [base, base + size as u64] {
            gpu.mem_map(address, size, handle).unwrap();
            gpu.mem_set_access(address, size, 0).unwrap();
            charged("a map", 77.0 + 36.0);
        }
        gpu.mem_unmap(base, 2 * size).unwrap();
        charged("an unmap of two mappings", 2.0 * 36.0);
        gpu.mem_release(handle).unwrap();
        charged("a release", 38.0 + 370.0);
        let plain = gpu.mem_alloc(size).unwrap();
        charged("cuMemAlloc", 88.0 + 100.0);
        gpu.mem_free(plain).unwrap();
        charged("cuMemFree", 75.0 + 370.0);
    });
}

#[test]
fn functions_are_found_by_version_and_default_stream() {
    type Find = extern "C" fn(*const std::ffi::c_char, &mut usize, i32, u64, &mut i32) -> i32;
    passes(|gpu| {
        // SAFETY: that is the function's type.
        let find: Find = unsafe { gpu.symbol("cuGetProcAddress_v2") }.unwrap();
        for (name, version, flags, symbol) in [
            (c"cuMemAlloc", 12000, 0, "cuMemAlloc_v2"),
            (c"cuCtxCreate", 12000, 0, "cuCtxCreate_v2"),
            (c"cuCtxCreate", 13000, 0, "cuCtxCreate_v4"),
            (c"cuStreamGetCaptureInfo", 13000, 2, "cuStreamGetCaptureInfo_v3_ptsz"),
            (c"cuNothing", 13000, 0, "cuNothing"),
        ] {
            let (mut address, mut status) = (1, 0);
            assert_eq!(find(name.as_ptr(), &mut address, version, flags, &mut status), 0);
            // SAFETY: the address is only compared.
            let exported = unsafe { gpu.symbol::<usize>(symbol) };
            assert_eq!(address, exported.unwrap_or(0), "{symbol}");
        }

        // SAFETY: that is the function's type.
        let id_of: extern "C" fn(Stream, &mut u64) -> i32 =
            unsafe { gpu.symbol("cuStreamGetId_ptsz") }.unwrap();
        let mut id = 0;
        id_of(Stream::NULL, &mut id);
        assert_eq!(gpu.stream_id(Stream::PER_THREAD), Ok(id));
        assert_ne!(gpu.stream_id(Stream::NULL), Ok(id));
    });
}
