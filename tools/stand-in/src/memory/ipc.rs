//! Sharing a plain allocation's bytes with another process. Races between processes go unseen.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

use super::backing::Backing;
use super::{Kind, Memory};
use crate::error::{Code, Result};

const MAGIC: u64 = u64::from_le_bytes(*b"cudasim1");

/// `CUipcMemHandle`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct IpcHandle {
    magic: u64,
    process: u64,
    descriptor: u64,
    size: u64,
    unused: [u64; 4],
}

fn shared_copy(size: u64, old: Option<&mut Backing>) -> Result<Backing> {
    // SAFETY: the name is a C string, and a new descriptor is owned by nothing else.
    let file = unsafe {
        match libc::memfd_create(c"cudasim".as_ptr(), libc::MFD_CLOEXEC) {
            -1 => return Err(Code::OPERATING_SYSTEM),
            descriptor => File::from_raw_fd(descriptor),
        }
    };
    file.set_len(size).map_err(|_| Code::OPERATING_SYSTEM)?;
    let mut shared = Backing::new(size, Some(file))?;
    if let Some(old) = old {
        shared.bytes().copy_from_slice(old.bytes());
    }
    Ok(shared)
}

impl Memory {
    pub fn export(&mut self, address: u64) -> Result<IpcHandle> {
        let found = self.find(address).filter(|(_, region)| region.kind == Kind::Plain);
        let key = found.ok_or(Code::INVALID_VALUE)?.1.physical;
        let physical = &mut self.physical[key];
        if physical.backing.as_ref().is_none_or(|backing| backing.file.is_none()) {
            physical.backing = Some(shared_copy(physical.size, physical.backing.as_mut())?);
        }
        let file = physical.backing.as_ref().and_then(|backing| backing.file.as_ref());
        Ok(IpcHandle {
            magic: MAGIC,
            process: std::process::id().into(),
            descriptor: file.expect("shared above").as_raw_fd() as u64,
            size: physical.size,
            unused: [0; 4],
        })
    }

    pub fn import(&mut self, handle: IpcHandle, device: usize, context: usize) -> Result<u64> {
        if handle.magic != MAGIC {
            return Err(Code::INVALID_HANDLE);
        }
        if handle.process == u64::from(std::process::id()) {
            return Err(Code::INVALID_CONTEXT);
        }
        let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
        let file =
            File::options().read(true).write(true).open(path).map_err(|_| Code::INVALID_HANDLE)?;
        let backing = Backing::new(handle.size, Some(file))?;
        let address = self.allocate(Kind::Imported, handle.size, device, context)?;
        self.physical[self.regions[&address].physical].backing = Some(backing);
        Ok(address)
    }
}
