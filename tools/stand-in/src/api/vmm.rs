//! The virtual memory calls. They need no context, and no capture notices them.

use std::ffi::c_void;

use super::arguments::{In, Out, valid};
use crate::error::{Code, Result};
use crate::memory::Rights;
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
    /// Windows metadata and flags, which change nothing here.
    rest: [u64; 2],
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: Location,
    flags: i32,
}

driver_calls! {
    fn cuMemGetAllocationGranularity(granularity: Out<u64>, properties: In<Properties>, _option: i32) {
        drop(supported(0)?);
        properties.get()?.device()?;
        granularity.put(settings::GRANULARITY.get())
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
        if properties.handle_types & !FILE_DESCRIPTOR != 0 {
            return Err(Code::NOT_PERMITTED);
        }
        handle.put(supported(flags)?.memory.create(properties.device()?, size, properties.handle_types != 0)?)
    }

    fn cuMemRetainAllocationHandle(handle: Out<u64>, address: u64) {
        valid(!handle.is_null())?;
        handle.put(lock().memory.retain(address)?)
    }

    fn cuMemGetAllocationPropertiesFromHandle(properties: Out<Properties>, handle: u64) {
        let (device, is_exportable) = lock().memory.properties(handle)?;
        let location = Location { kind: LOCATION_DEVICE, id: device as i32 };
        properties.put(Properties { kind: PINNED, handle_types: is_exportable.into(), location, rest: [0; 2] })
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

    /// Only the rule is modelled: sharing a handle is not.
    fn cuMemExportToShareableHandle(_shareable: Out<c_void>, handle: u64, _kind: i32, flags: u64) {
        let (_, is_exportable) = supported(flags)?.memory.properties(handle)?;
        require!(is_exportable, "export was not asked for when handle {handle:#x} was created");
        Err(Code::NOT_SUPPORTED)
    }

    fn cuMemImportFromShareableHandle(_handle: Out<u64>, _shareable: In<c_void>, _kind: i32) {
        Err(Code::NOT_SUPPORTED)
    }
}

fn supported(flags: u64) -> Result<Locked> {
    require!(flags == 0, "flags must be 0, not {flags}");
    if settings::VMM.is_on() { Ok(lock()) } else { Err(Code::NOT_SUPPORTED) }
}

impl Properties {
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
