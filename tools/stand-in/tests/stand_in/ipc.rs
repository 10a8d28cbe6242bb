//! Plain allocations and events that are shared by IPC handles.

use cudasim_api::{Error, Stream};

use crate::harness::{passes, twins};
use crate::peer::Peer;

#[test]
fn a_handle_opened_twice_has_one_address_until_its_second_close() {
    passes(|gpu| {
        let (peer, socket) = Peer::start(|socket| {
            let handle = socket.receive();
            let address = gpu.ipc_open(handle).unwrap();
            assert_eq!(gpu.ipc_open(handle), Ok(address));
            gpu.context_create(0).unwrap();
            assert_eq!(gpu.ipc_open(handle), Err(Error::INVALID_CONTEXT));
            gpu.pop_current().unwrap();
            gpu.ipc_close(address).unwrap();
            gpu.upload(address + 1, &[9], Stream::NULL).unwrap();
            assert_eq!((gpu.sim.transfers().ipc_mappings, gpu.sim.counts().held_bytes), (1, 0));
            gpu.ipc_close(address).unwrap();
            assert_eq!((gpu.sim.transfers().ipc_mappings, gpu.sim.transfers().ipc_opens), (0, 2));
        });
        let block = gpu.mem_alloc(3).unwrap();
        gpu.upload(block, &[1, 2, 3], Stream::NULL).unwrap();
        let handle = gpu.ipc_handle(block).unwrap();
        assert_eq!(gpu.ipc_open(handle), Err(Error::INVALID_CONTEXT));
        socket.send(handle);
        peer.join();
        assert_eq!(gpu.download(block, 3, Stream::NULL).unwrap(), [1, 9, 3]);
    });
}

#[test]
fn opened_allocations_hold_no_descriptor_on_either_side() {
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    passes(|gpu| {
        let (peer, socket) = Peer::start(|socket| {
            let before = descriptors();
            for _ in 0..100 {
                gpu.ipc_open(socket.receive()).unwrap();
            }
            assert_eq!(descriptors(), before);
        });
        let before = descriptors();
        (0..100).for_each(|_| socket.send(gpu.ipc_handle(gpu.mem_alloc(8).unwrap()).unwrap()));
        assert_eq!(descriptors(), before + 1);
        peer.join();
    });
}

#[test]
fn a_stale_or_garbled_handle_is_refused() {
    passes(|gpu| {
        let (peer, socket) = Peer::start(|socket| {
            let old = gpu.mem_alloc(8).unwrap();
            let stale = gpu.ipc_handle(old).unwrap();
            gpu.mem_free(old).unwrap();
            assert_eq!(gpu.mem_alloc(8), Ok(old));
            socket.send(gpu.ipc_handle(old).unwrap());
            socket.send(stale);
            socket.receive();
        });
        let (live, stale) = (socket.receive(), socket.receive());
        for handle in [stale, [0; 64], [0xff; 64]] {
            assert_eq!(gpu.ipc_open(handle), Err(Error::INVALID_HANDLE));
        }
        assert_eq!(gpu.event_ipc_open(live), Err(Error::INVALID_HANDLE));
        let address = gpu.ipc_open(live).unwrap();
        peer.kill();
        gpu.sim.expect(Stream::NULL, address, 8, 0xdb).unwrap();
        assert_eq!(gpu.ipc_open(live), Err(Error::INVALID_HANDLE));
    });
}

#[test]
fn a_use_after_the_exporters_free() {
    twins("was freed by its exporter", |gpu, is_careful| {
        let (peer, socket) = Peer::start(|socket| {
            let block = gpu.mem_alloc(8).unwrap();
            socket.send(gpu.ipc_handle(block).unwrap());
            socket.meet();
            if !is_careful {
                gpu.mem_free(block).unwrap();
            }
        });
        let address = gpu.ipc_open(socket.receive()).unwrap();
        socket.meet();
        peer.join();
        gpu.sim.read(Stream::NULL, address, 8).unwrap();
    });
}

#[test]
fn only_an_untimed_interprocess_event_has_a_handle() {
    passes(|gpu| {
        let mut event = gpu.event_create().unwrap();
        assert_eq!(gpu.event_ipc_handle(event), Err(Error::INVALID_HANDLE));
        // SAFETY: `event` outlives the call.
        assert_eq!(unsafe { (gpu.raw.cuEventCreate)(&mut event, 4) }, Error::INVALID_VALUE.0);
        let handle = gpu.event_ipc_handle(gpu.event_create_interprocess().unwrap()).unwrap();
        assert_eq!(gpu.event_ipc_open(handle), Err(Error::INVALID_CONTEXT));
    });
}

#[test]
fn an_opened_event_follows_the_recorders_work() {
    passes(|gpu| {
        let (peer, socket) = Peer::start(|socket| {
            let event = gpu.event_create_interprocess().unwrap();
            gpu.sim.read(Stream::NULL, 0, 0).unwrap();
            gpu.event_record(event, Stream::NULL).unwrap();
            socket.send(gpu.event_ipc_handle(event).unwrap());
            socket.meet();
            gpu.sim.finish_all();
            socket.meet();
            socket.meet();
        });
        let event = gpu.event_ipc_open(socket.receive()).unwrap();
        let stream = gpu.stream_create().unwrap();
        gpu.stream_wait_event(stream, event).unwrap();
        assert_eq!((gpu.event_query(event), gpu.stream_query(stream)), (Ok(false), Ok(false)));
        socket.meet();
        socket.meet();
        assert_eq!((gpu.stream_query(stream), gpu.event_query(event)), (Ok(true), Ok(true)));
        socket.meet();
        peer.join();
    });
}

#[test]
fn a_wait_in_one_process_completes_the_work_of_another() {
    for is_through_stream in [false, true] {
        passes(|gpu| {
            let (peer, socket) = Peer::start(|socket| {
                let event = gpu.event_ipc_open(socket.receive()).unwrap();
                gpu.sim.read(Stream::NULL, 0, 0).unwrap();
                gpu.event_record(event, Stream::NULL).unwrap();
                assert_eq!(gpu.stream_query(Stream::NULL), Ok(false));
                socket.meet();
                socket.meet();
                assert_eq!(gpu.stream_query(Stream::NULL), Ok(true));
            });
            let event = gpu.event_create_interprocess().unwrap();
            socket.send(gpu.event_ipc_handle(event).unwrap());
            socket.meet();
            assert_eq!(gpu.event_query(event), Ok(false));
            if is_through_stream {
                gpu.stream_wait_event(Stream::NULL, event).unwrap();
                gpu.synchronize().unwrap();
            } else {
                gpu.event_synchronize(event).unwrap();
            }
            socket.meet();
            peer.join();
            assert_eq!(gpu.event_query(event), Ok(true));
        });
    }
}

#[test]
fn an_event_used_after_its_exporter_destroyed_it() {
    twins("destroyed by its exporter", |gpu, is_careful| {
        let (peer, socket) = Peer::start(|socket| {
            let event = gpu.event_create_interprocess().unwrap();
            socket.send(gpu.event_ipc_handle(event).unwrap());
            socket.meet();
            gpu.event_destroy(event).unwrap();
        });
        let event = gpu.event_ipc_open(socket.receive()).unwrap();
        gpu.event_query(event).unwrap();
        socket.meet();
        peer.join();
        if !is_careful {
            gpu.event_query(event).unwrap();
        }
        gpu.event_destroy(event).unwrap();
    });
}
