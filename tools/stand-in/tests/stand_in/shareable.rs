//! Handles that are exported as file descriptors.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use cudasim_api::raw::AllocationProp;
use cudasim_api::{Error, Handle, Stream};

use crate::harness::{Gpu, PAGE, passes, twins};
use crate::peer::Peer;

fn exportable(gpu: &Gpu) -> Handle {
    gpu.mem_create_with(PAGE, AllocationProp::device(0).exportable()).unwrap()
}

/// Maps a page and releases the handle.
fn mapped(gpu: &Gpu, handle: Handle) -> u64 {
    let address = gpu.address_reserve(PAGE).unwrap();
    gpu.mem_map(address, PAGE, handle).unwrap();
    gpu.mem_set_access(address, PAGE, 0).unwrap();
    gpu.mem_release(handle).unwrap();
    address
}

/// A page that is filled before it is exported.
fn exported(gpu: &Gpu, value: u8) -> (u64, OwnedFd) {
    let address = mapped(gpu, exportable(gpu));
    gpu.memset_async(address, value, PAGE, Stream::NULL).unwrap();
    gpu.synchronize().unwrap();
    let handle = gpu.mem_retain(address).unwrap();
    let descriptor = gpu.mem_export(handle).unwrap();
    gpu.mem_release(handle).unwrap();
    (address, descriptor)
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The host memory of the file behind everything that this process shares.
fn shared_bytes() -> u64 {
    let mut paths = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_ours =
        |path: &_| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("cudasim"));
    fs::metadata(paths.find(is_ours).unwrap()).unwrap().blocks() * 512
}

#[test]
fn bytes_go_both_ways_and_take_none_of_the_importers_device() {
    passes(|gpu| {
        let (peer, socket) = Peer::start(|socket| {
            gpu.sim.set("capacity", 0);
            let address = mapped(gpu, gpu.mem_import(socket.receive_descriptor()).unwrap());
            gpu.sim.expect(Stream::NULL, address, PAGE, 7).unwrap();
            gpu.upload(address + 5, &[1, 2], Stream::NULL).unwrap();
            let (counts, shared) = (gpu.sim.counts(), gpu.sim.transfers());
            assert_eq!((counts.held_bytes, counts.handles), (0, 0));
            assert_eq!((shared.imports, shared.imported_handles), (1, 1));
            assert_eq!([shared.imported_bytes, shared.imported_mapped_bytes], [PAGE as u64; 2]);
            gpu.mem_unmap(address, PAGE).unwrap();
            let shared = gpu.sim.transfers();
            assert_eq!(
                [shared.imported_handles, shared.imported_bytes, shared.imported_mapped_bytes],
                [0; 3]
            );
        });
        let (address, descriptor) = exported(gpu, 7);
        socket.send_descriptor(descriptor);
        peer.join();
        assert_eq!(gpu.download(address + 4, 4, Stream::NULL).unwrap(), [7, 1, 2, 7]);
        assert_eq!(gpu.sim.transfers().exports, 1);
    });
}

#[test]
fn an_import_outlives_the_exporters_release_and_death() {
    passes(|gpu| {
        let (peer, socket) = Peer::start(|socket| {
            for value in 1..=8 {
                let (address, descriptor) = exported(gpu, value);
                socket.send_descriptor(descriptor);
                socket.meet();
                gpu.mem_unmap(address, PAGE).unwrap();
            }
            socket.send_descriptor(exported(gpu, 9).1);
            socket.receive();
        });
        let mut addresses = Vec::new();
        for _ in 1..=8 {
            addresses.push(mapped(gpu, gpu.mem_import(socket.receive_descriptor()).unwrap()));
            socket.meet();
        }
        let last = socket.receive_descriptor();
        peer.kill();
        addresses.push(mapped(gpu, gpu.mem_import(last).unwrap()));
        for (address, value) in addresses.into_iter().zip(1..) {
            gpu.sim.expect(Stream::NULL, address, PAGE, value).unwrap();
        }
    });
}

#[test]
fn host_memory_returns_once_the_last_importer_is_dead() {
    passes(|gpu| {
        let (peer, socket) = Peer::start(|socket| {
            mapped(gpu, gpu.mem_import(socket.receive_descriptor()).unwrap());
            socket.meet();
            socket.receive();
        });
        let (address, descriptor) = exported(gpu, 7);
        socket.send_descriptor(descriptor);
        socket.meet();
        gpu.mem_unmap(address, PAGE).unwrap();
        assert!(shared_bytes() >= PAGE as u64);
        peer.kill();
        let handle = exportable(gpu);
        let next = mapped(gpu, gpu.mem_import(gpu.mem_export(handle).unwrap()).unwrap());
        assert!(shared_bytes() < PAGE as u64);
        gpu.sim.expect(Stream::NULL, next, PAGE, 0xdb).unwrap();
    });
}

#[test]
fn thousands_of_shared_pages_hold_no_descriptor_and_no_bytes() {
    const PAGES: usize = 3000;
    passes(|gpu| {
        gpu.sim.set("bytes", 0);
        let (peer, socket) = Peer::start(|socket| {
            let before = descriptors();
            for _ in 0..2 * PAGES {
                let address = mapped(gpu, gpu.mem_import(socket.receive_descriptor()).unwrap());
                gpu.memset_async(address, 1, PAGE, Stream::NULL).unwrap();
            }
            assert_eq!(descriptors(), before);
            socket.meet();
        });
        let before = descriptors();
        for _ in 0..PAGES {
            let handle = exportable(gpu);
            socket.send_descriptor(gpu.mem_export(handle).unwrap());
            socket.send_descriptor(gpu.mem_export(handle).unwrap());
        }
        socket.meet();
        assert_eq!(descriptors(), before + 1);
        assert!(shared_bytes() < 128 * PAGES as u64);
        peer.join();
    });
}

#[test]
fn a_descriptor_survives_exec() {
    passes(|gpu| {
        let (_, descriptor) = exported(gpu, 7);
        let (peer, socket) = Peer::start(|socket| {
            // SAFETY: the descriptor was inherited, and nothing else here owns it.
            let inherited = unsafe { OwnedFd::from_raw_fd(socket.receive()[0].into()) };
            let address = mapped(gpu, gpu.mem_import(inherited).unwrap());
            gpu.upload(address, &[8], Stream::NULL).unwrap();
        });
        socket.send([descriptor.as_raw_fd() as u8; 64]);
        peer.join();
        gpu.sim
            .expect(Stream::NULL, mapped(gpu, gpu.mem_import(descriptor).unwrap()), 1, 8)
            .unwrap();
    });
}

#[test]
fn a_race_through_an_import_in_the_same_process() {
    twins("race", |gpu, is_careful| {
        let (address, descriptor) = exported(gpu, 7);
        let alias = mapped(gpu, gpu.mem_import(descriptor).unwrap());
        let (first, second) = (gpu.stream_create().unwrap(), gpu.stream_create().unwrap());
        gpu.memset_async(address, 8, PAGE, first).unwrap();
        if is_careful {
            gpu.stream_wait_stream(second, first).unwrap();
        }
        gpu.sim.expect(second, alias, PAGE, 8).unwrap();
        gpu.synchronize().unwrap();
        for (mapping, pages) in [(address, 1), (alias, 0)] {
            gpu.mem_unmap(mapping, PAGE).unwrap();
            let counts = gpu.sim.counts();
            assert_eq!((counts.handles, counts.held_bytes), (pages, pages * PAGE as u64));
        }
    });
}

#[test]
fn export_must_be_asked_for() {
    twins("export was not asked for", |gpu, is_careful| {
        let handle = if is_careful { exportable(gpu) } else { gpu.mem_create(PAGE, 0).unwrap() };
        gpu.mem_export(handle).unwrap();
    });
}

#[test]
fn an_import_is_not_exported_again() {
    twins("cannot be exported again", |gpu, is_careful| {
        let handle = exportable(gpu);
        let import = gpu.mem_import(gpu.mem_export(handle).unwrap()).unwrap();
        gpu.mem_export(if is_careful { handle } else { import }).unwrap();
    });
}

#[test]
fn an_import_maps_at_its_own_size() {
    twins("a handle maps whole", |gpu, is_careful| {
        let properties = AllocationProp::device(1).exportable().rdma_capable();
        let descriptor = gpu.mem_export(gpu.mem_create_with(2 * PAGE, properties).unwrap());
        let import = gpu.mem_import(descriptor.unwrap()).unwrap();
        assert_eq!(gpu.mem_properties(import), Ok(properties));
        let size = if is_careful { 2 * PAGE } else { PAGE };
        gpu.mem_map(gpu.address_reserve(size).unwrap(), size, import).unwrap();
    });
}

#[test]
fn other_descriptors_are_refused() {
    passes(|gpu| {
        let (_, descriptor) = exported(gpu, 7);
        let reopened = File::open(format!("/proc/self/fd/{}", descriptor.as_raw_fd())).unwrap();
        let others: [OwnedFd; 3] = [
            File::open("/dev/null").unwrap().into(),
            std::io::pipe().unwrap().0.into(),
            reopened.into(),
        ];
        for other in others {
            assert_eq!(gpu.mem_import(other), Err(Error::INVALID_VALUE));
        }
        assert_eq!(gpu.sim.transfers().imports, 0);
    });
}

#[test]
fn the_sharing_calls_can_be_looked_up_and_failed() {
    type Lookup = extern "C" fn(*const std::ffi::c_char, &mut usize, i32, u64) -> i32;
    passes(|gpu| {
        // SAFETY: that is its declaration.
        let lookup = unsafe { gpu.symbol::<Lookup>("cuGetProcAddress") }.unwrap();
        for (name, function) in [
            (c"cuMemExportToShareableHandle", gpu.raw.cuMemExportToShareableHandle as usize),
            (c"cuMemImportFromShareableHandle", gpu.raw.cuMemImportFromShareableHandle as usize),
            (c"cuIpcGetEventHandle", gpu.raw.cuIpcGetEventHandle as usize),
            (c"cuIpcOpenEventHandle", gpu.raw.cuIpcOpenEventHandle as usize),
        ] {
            let mut found = 0;
            assert_eq!((lookup(name.as_ptr(), &mut found, 12000, 0), found), (0, function));
        }
        let (handle, before) = (exportable(gpu), descriptors());
        gpu.sim.fail("cuMemExportToShareableHandle", 1, 1, Error::UNKNOWN);
        gpu.sim.fail("cuMemImportFromShareableHandle", 1, 1, Error::UNKNOWN);
        assert_eq!((gpu.mem_export(handle).err(), descriptors()), (Some(Error::UNKNOWN), before));
        let descriptor = gpu.mem_export(handle).unwrap();
        assert_eq!(gpu.mem_import(&descriptor), Err(Error::UNKNOWN));
        gpu.mem_import(&descriptor).unwrap();
    });
}
