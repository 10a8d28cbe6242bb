//! The virtual memory calls. They need no context, and no capture notices them.

use super::arguments::{In, Out, valid};
use crate::error::{Code, Result};
use crate::memory::{Abilities, Rights};
use crate::model::{Locked, device_index, lock};
use crate::settings;

const PINNED: i32 = 1;
const LOCATION_DEVICE: i32 = 1;
const FILE_DESCRIPTOR: i32 = 1;

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: i32,
    id: i32,
}

/// `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: i32,
    handle_types: i32,
    location: Location,
    windows_metadata: u64,
    compression: u8,
    is_rdma_capable: u8,
    other_flags: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: Location,
    flags: i32,
}

driver_calls! {
    fn cuMemGetAllocationGranularity(granularity: Out<u64>, properties: In<Properties>, option: i32) {
        drop(supported(0)?);
        properties.get()?.device()?;
        let minimum = settings::GRANULARITY.get();
        granularity.put(match option {
            0 => minimum,
            1 => minimum.max(settings::RECOMMENDED_GRANULARITY.get()),
            _ => return Err(Code::INVALID_VALUE),
        })
    }

    fn cuMemAddressReserve(address: Out<u64>, size: u64, alignment: u64, hint: u64, flags: u64) {
        valid(!address.is_null())?;
        address.put(supported(flags)?.memory.reserve(size, alignment, hint)?)
    }

    fn cuMemAddressFree(address: u64, size: u64) {
        lock().memory.unreserve(address, size)
    }

    fn cuMemCreate(handle: Out<u64>, size: u64, properties: In<Properties>, flags: u64) {
        valid(!handle.is_null())?;
        let properties = properties.get()?;
        handle.put(supported(flags)?.memory.create(properties.device()?, size, properties.abilities()?)?)
    }

    fn cuMemRetainAllocationHandle(handle: Out<u64>, address: u64) {
        valid(!handle.is_null())?;
        handle.put(lock().memory.retain(address)?)
    }

    fn cuMemGetAllocationPropertiesFromHandle(properties: Out<Properties>, handle: u64) {
        let (device, abilities) = lock().memory.properties(handle)?;
        let location = Location { kind: LOCATION_DEVICE, id: device as i32 };
        properties.put(Properties {
            kind: PINNED,
            handle_types: abilities.is_exportable.into(),
            location,
            windows_metadata: 0,
            compression: 0,
            is_rdma_capable: abilities.is_rdma_capable.into(),
            other_flags: [0; 6],
        })
    }

    fn cuMemRelease(handle: u64) {
        lock().memory.release(handle)
    }

    fn cuMemMap(address: u64, size: u64, offset: u64, handle: u64, flags: u64) {
        supported(flags)?.memory.map(address, size, offset, handle)
    }

    fn cuMemUnmap(address: u64, size: u64) {
        let driver = &mut *lock();
        driver.memory.unmap(address, size, &driver.time)
    }

    fn cuMemSetAccess(address: u64, size: u64, accesses: In<Access>, count: usize) {
        require!(count > 0, "no access is described");
        let grants = (0..count).map(|index| accesses.at(index)?.rights()).collect::<Result<Vec<_>>>()?;
        let driver = &mut *supported(0)?;
        driver.memory.set_access(address, size, &grants, &driver.time)
    }

    fn cuMemExportToShareableHandle(descriptor: Out<i32>, handle: u64, kind: i32, flags: u64) {
        valid(!descriptor.is_null())?;
        require!(kind == FILE_DESCRIPTOR, "handle {handle:#x} was not created for handle type {kind}");
        descriptor.put(supported(flags)?.memory.export(handle)?)
    }

    /// The descriptor is the value of the pointer argument, not what it points to.
    fn cuMemImportFromShareableHandle(handle: Out<u64>, descriptor: i64, kind: i32) {
        valid(!handle.is_null())?;
        if kind != FILE_DESCRIPTOR || !settings::POSIX_FD.is_on() {
            return Err(Code::NOT_SUPPORTED);
        }
        let descriptor = i32::try_from(descriptor).map_err(|_| Code::INVALID_VALUE)?;
        handle.put(supported(0)?.memory.import(descriptor)?)
    }
}

fn supported(flags: u64) -> Result<Locked> {
    require!(flags == 0, "flags must be 0, not {flags}");
    if settings::VMM.is_on() { Ok(lock()) } else { Err(Code::NOT_SUPPORTED) }
}

impl Properties {
    fn abilities(&self) -> Result<Abilities> {
        let (is_exportable, is_rdma_capable) = (self.handle_types != 0, self.is_rdma_capable != 0);
        if self.handle_types & !FILE_DESCRIPTOR != 0 {
            return Err(Code::NOT_PERMITTED);
        }
        let has_rdma = settings::RDMA.is_on() && settings::RDMA_VMM.is_on();
        if (is_exportable && !settings::POSIX_FD.is_on()) || (is_rdma_capable && !has_rdma) {
            return Err(Code::NOT_SUPPORTED);
        }
        if is_exportable && settings::POSIX_FD_FAILS.is_on() {
            return Err(Code::INVALID_VALUE);
        }
        Ok(Abilities { is_exportable, is_rdma_capable })
    }

    fn device(&self) -> Result<usize> {
        if self.kind != PINNED || self.location.kind != LOCATION_DEVICE {
            return Err(Code::NOT_SUPPORTED);
        }
        device_index(self.location.id)
    }
}

impl Access {
    fn rights(&self) -> Result<Rights> {
        require!(self.location.kind == LOCATION_DEVICE, "device pages cannot be given host access");
        require!(matches!(self.flags, 0 | 1 | 3), "{} is no access flag", self.flags);
        Ok(Rights {
            device: device_index(self.location.id)?,
            read: self.flags & 1 != 0,
            write: self.flags & 2 != 0,
        })
    }
}
