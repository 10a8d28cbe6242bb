//! What a device says that it can do, and the settings that take it away.

use cudasim_api::Error;
use cudasim_api::raw::AllocationProp;

use crate::harness::{PAGE, passes};
use crate::peer::Peer;

#[test]
fn an_ability_that_is_off_is_neither_advertised_nor_served() {
    passes(|gpu| {
        let plain = AllocationProp::device(0);
        for (setting, attribute, properties) in [
            ("posix_fd", 103, plain.exportable()),
            ("rdma_vmm", 110, plain.rdma_capable()),
            ("rdma", 116, plain.rdma_capable()),
        ] {
            assert_eq!(gpu.device_attribute(0, attribute), Ok(1));
            gpu.mem_create_with(PAGE, properties).unwrap();
            gpu.sim.set(setting, 0);
            assert_eq!(gpu.device_attribute(0, attribute), Ok(0));
            assert_eq!(gpu.mem_create_with(PAGE, properties), Err(Error::NOT_SUPPORTED));
            gpu.mem_create_with(PAGE, plain).unwrap();
            gpu.sim.set(setting, 1);
        }
    });
}

#[test]
fn an_advertised_ability_can_still_fail() {
    passes(|gpu| {
        gpu.sim.set("posix_fd_fails", 1);
        gpu.sim.set("rdma_fails", 1);
        assert_eq!([103, 110, 116].map(|attribute| gpu.device_attribute(0, attribute)), [Ok(1); 3]);
        let plain = AllocationProp::device(0);
        assert_eq!(gpu.mem_create_with(PAGE, plain.exportable()), Err(Error::INVALID_VALUE));
        for (properties, granted) in [(plain.rdma_capable(), Err(Error::UNKNOWN)), (plain, Ok(()))]
        {
            let address = gpu.address_reserve(PAGE).unwrap();
            gpu.mem_map(address, PAGE, gpu.mem_create_with(PAGE, properties).unwrap()).unwrap();
            assert_eq!(gpu.mem_set_access(address, PAGE, 0), granted);
        }
    });
}

#[test]
fn the_recommended_granularity_is_only_advice() {
    passes(|gpu| {
        assert_eq!(gpu.recommended_granularity(0), Ok(PAGE));
        gpu.sim.set("recommended_granularity", 8 * PAGE as u64);
        assert_eq!((gpu.granularity(0), gpu.recommended_granularity(0)), (Ok(PAGE), Ok(8 * PAGE)));
        gpu.mem_create(PAGE, 0).unwrap();
    });
}

#[test]
fn a_uuid_names_one_device_in_every_process() {
    passes(|gpu| {
        let uuid = |device| gpu.device_uuid(device).unwrap();
        let (peer, socket) =
            Peer::start(|socket| socket.send(uuid(1).repeat(4).try_into().unwrap()));
        assert_eq!(socket.receive()[..16], uuid(1));
        assert_ne!(uuid(0), uuid(1));
        peer.join();
    });
}
