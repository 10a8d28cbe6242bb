//! Questions about devices. Apart from its name and memory, each passes for an H100.

use std::ffi::c_char;

use super::arguments::{Out, valid};
use crate::error::Code;
use crate::model::device_index;
use crate::settings;

driver_calls! {
    fn cuDeviceGetCount(count: Out<i32>) {
        count.put(settings::DEVICES.get() as i32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        device_index(ordinal)?;
        device.put(ordinal)
    }

    fn cuDeviceGetName(name: Out<c_char>, size: i32, device: i32) {
        device_index(device)?;
        valid(size > 0)?;
        let bytes = "cudasim stand-in".bytes().take(size as usize - 1).chain([0]);
        bytes.enumerate().try_for_each(|(index, byte)| name.put_at(index, byte as c_char))
    }

    fn cuDeviceGetUuid_v2 | cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) {
        let mut bytes = *b"cudasim-device-0";
        bytes[15] += device_index(device)? as u8;
        uuid.put(bytes)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) {
        device_index(device)?;
        bytes.put(settings::CAPACITY.get())
    }

    fn cuDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) {
        let are_two = device_index(device)? != device_index(peer)?;
        can.put((are_two && settings::PEER.is_on()).into())
    }

    fn cuDeviceGetAttribute(value: Out<i32>, attribute: i32, device: i32) {
        device_index(device)?;
        value.put(attribute_value(attribute, device).ok_or(Code::INVALID_VALUE)?)
    }
}

/// By the numbers of `CUdevice_attribute`.
fn attribute_value(attribute: i32, device: i32) -> Option<i32> {
    Some(match attribute {
        1..=3 => 1024,           // threads in a block; its x and y
        4 => 64,                 // a block's z
        5 | 11 => i32::MAX,      // a grid's x; pitch
        6 | 7 => 65535,          // a grid's y and z
        8 => 48 << 10,           // shared memory for a block
        9 | 12 | 82 => 64 << 10, // constant memory; registers
        10 | 106 => 32,          // warp size; blocks on a multiprocessor
        13 => 1_980_000,         // clock
        14 => 512,               // texture alignment
        16 => 132,               // multiprocessors
        33 => device + 1,        // PCI bus
        36 => 2_619_000,         // memory clock
        37 => 5120,              // memory bus width
        38 => 50 << 20,          // L2 cache
        39 => 2048,              // threads on a multiprocessor
        40 => 3,                 // copy engines
        75 => 9,                 // compute capability, major
        81 => 228 << 10,         // shared memory on a multiprocessor
        97 => 227 << 10,         // shared memory for a block that opts in
        83 | 89 => settings::MANAGED.get() as i32,
        102 => settings::VMM.get() as i32,
        103 => (settings::VMM.is_on() && settings::POSIX_FD.is_on()).into(),
        110 => (settings::VMM.is_on() && settings::RDMA_VMM.is_on()).into(),
        116 => settings::RDMA.get() as i32,
        // Overlap, mapped host memory, concurrent kernels, ECC, unified addresses, priorities,
        // cooperative launch, memory pools, IPC events.
        15 | 19 | 31 | 32 | 41 | 78 | 95 | 115 | 125 => 1,
        // Timeout, integrated, compute mode, PCI device, TCC, PCI domain, minor capability,
        // multi-GPU board, pageable access, fabric handles, multicast.
        17 | 18 | 20 | 34 | 35 | 50 | 76 | 84 | 88 | 128 | 132 => 0,
        _ => return None,
    })
}
