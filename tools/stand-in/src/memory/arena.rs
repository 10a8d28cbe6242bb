//! The one sparse file that holds everything a process shares, and has no name to leave behind.
//!
//! The file starts with a table of records, and each record has a slot for its bytes further on. A
//! ticket to a slot is a fresh open file description, positioned at the record and holding a lock on
//! it. The kernel keeps a description, and so its lock, while any process has a descriptor or a
//! mapping made from it. So no descriptor needs to stay open, and the owner can tell when a slot may
//! be used again, however the other processes ended.

use std::collections::VecDeque;
use std::ffi::CString;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::error::{Code, Result};

const RECORD_SIZE: u64 = 64;
const SLOT_SIZE: u64 = 1 << 40;
/// Slot 0 is the table.
const SLOTS: u64 = 1 << 22;
const FILE_SIZE: u64 = SLOTS * SLOT_SIZE;

/// What a slot holds. The value is the first word of its record.
#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Content {
    Handle = u64::from_le_bytes(*b"cudasimH"),
    Allocation = u64::from_le_bytes(*b"cudasimA"),
    Event = u64::from_le_bytes(*b"cudasimE"),
}

#[derive(Clone, Copy)]
pub struct Record {
    pub size: u64,
    pub device: usize,
    pub is_rdma_capable: bool,
}

/// The file's inode and a serial number, which together never name two objects.
pub type Identity = (u64, u64);

/// `CUipcMemHandle` and `CUipcEventHandle`: where another process finds a slot.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle {
    content: u64,
    process: u64,
    descriptor: u64,
    inode: u64,
    index: u64,
    serial: u64,
    unused: [u64; 2],
}

struct Table {
    last_serial: u64,
    last_index: u64,
    free: Vec<u64>,
    /// Slots that the owner has let go of, and that a ticket still held when last asked.
    retired: VecDeque<u64>,
}

static FILE: OnceLock<File> = OnceLock::new();

fn table() -> MutexGuard<'static, Table> {
    static TABLE: Mutex<Table> = Mutex::new(Table {
        last_serial: 0,
        last_index: 0,
        free: Vec::new(),
        retired: VecDeque::new(),
    });
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn system<T>(result: std::io::Result<T>) -> Result<T> {
    result.map_err(|_| Code::OPERATING_SYSTEM)
}

/// Takes over what a call that makes a descriptor returned.
fn adopt(descriptor: i32) -> Result<File> {
    match descriptor {
        -1 => Err(Code::OPERATING_SYSTEM),
        // SAFETY: a new descriptor is owned by nothing else.
        _ => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}

fn own_file() -> Result<&'static File> {
    if let Some(file) = FILE.get() {
        return Ok(file);
    }
    // SAFETY: the name is a C string.
    let file = adopt(unsafe { libc::memfd_create(c"cudasim".as_ptr(), libc::MFD_CLOEXEC) })?;
    system(file.set_len(FILE_SIZE))?;
    Ok(FILE.get_or_init(|| file))
}

/// Sets or tests a lock on a record, and gives the kind of lock that the kernel answered with.
fn lock_record(file: &File, index: u64, command: i32, kind: i32) -> Result<i32> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: (index * RECORD_SIZE) as i64,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(Code::OPERATING_SYSTEM),
        _ => Ok(lock.l_type.into()),
    }
}

fn open_ticket(path: String, index: u64, flags: i32) -> Result<File> {
    let path = CString::new(path).expect("a path of numbers");
    // SAFETY: the path is a C string.
    let mut file = adopt(unsafe { libc::open(path.as_ptr(), libc::O_RDWR | flags) })?;
    lock_record(&file, index, libc::F_OFD_SETLK, libc::F_RDLCK)?;
    system(file.seek(SeekFrom::Start(index * RECORD_SIZE)))?;
    Ok(file)
}

impl Table {
    /// Drops the bytes of a slot that no ticket holds, or keeps it to be asked about again.
    fn reclaim(&mut self, file: &File, index: u64) {
        const PUNCH: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        let start = (index * SLOT_SIZE) as i64;
        let is_free = lock_record(file, index, libc::F_OFD_GETLK, libc::F_WRLCK) == Ok(libc::F_UNLCK)
            // SAFETY: the call takes no pointer.
            && unsafe { libc::fallocate(file.as_raw_fd(), PUNCH, start, SLOT_SIZE as i64) } == 0;
        if is_free { self.free.push(index) } else { self.retired.push_back(index) }
    }

    /// Asking about two for each slot taken or retired keeps the backlog in proportion.
    fn reclaim_some(&mut self, file: &File) {
        for _ in 0..2 {
            if let Some(index) = self.retired.pop_front() {
                self.reclaim(file, index);
            }
        }
    }
}

/// A slot of this process's file. It starts as zeros.
pub struct Slot {
    file: &'static File,
    content: Content,
    index: u64,
    pub identity: Identity,
}

impl Slot {
    pub fn new(content: Content, record: Record) -> Result<Self> {
        let mut table = table();
        let file = own_file()?;
        let inode = system(file.metadata())?.ino();
        table.reclaim_some(file);
        if record.size > SLOT_SIZE / 2 || (table.free.is_empty() && table.last_index + 1 == SLOTS) {
            return Err(Code::OUT_OF_MEMORY);
        }
        let index = table.free.pop().unwrap_or_else(|| {
            table.last_index += 1;
            table.last_index
        });
        table.last_serial += 1;
        let serial = table.last_serial;
        drop(table);
        let slot = Self { file, content, index, identity: (inode, serial) };
        let Record { size, device, is_rdma_capable } = record;
        let words = [content as u64, serial, size, device as u64, is_rdma_capable.into()];
        system(file.write_all_at(words.map(u64::to_le_bytes).as_flattened(), index * RECORD_SIZE))?;
        Ok(slot)
    }

    /// The file, and where in it the slot's bytes start.
    pub fn place(&self) -> (&File, u64) {
        (self.file, self.index * SLOT_SIZE)
    }

    /// A descriptor for the caller to keep. NVIDIA does not promise close-on-exec, so it has none.
    pub fn ticket(&self) -> Result<File> {
        open_ticket(format!("/proc/thread-self/fd/{}", self.file.as_raw_fd()), self.index, 0)
    }

    pub fn ipc_handle(&self) -> IpcHandle {
        IpcHandle {
            content: self.content as u64,
            process: std::process::id().into(),
            descriptor: self.file.as_raw_fd() as u64,
            inode: self.identity.0,
            index: self.index,
            serial: self.identity.1,
            unused: [0; 2],
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // An IPC handle dies with its object, while an exported descriptor outlives it. An opener
        // locks the record before it reads it, so it is either refused or noticed below.
        if !matches!(self.content, Content::Handle) {
            let _ = self.file.write_all_at(&[0; 8], self.index * RECORD_SIZE);
        }
        let mut table = table();
        table.reclaim_some(self.file);
        table.reclaim(self.file, self.index);
    }
}

/// A hold on a slot of any process's file. A mapping made from it keeps the hold.
pub struct Ticket {
    file: File,
    index: u64,
    pub identity: Identity,
    pub record: Record,
}

impl Ticket {
    /// The descriptor stays the caller's.
    pub fn from_descriptor(descriptor: i32) -> Result<Self> {
        // SAFETY: the call takes no pointer, and fails on a number that is no descriptor.
        if unsafe { libc::fcntl(descriptor, libc::F_GET_SEALS) } == -1 {
            return Err(Code::INVALID_VALUE);
        }
        // SAFETY: as above.
        let file = adopt(unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) })?;
        Self::read(file, Content::Handle).ok_or(Code::INVALID_VALUE)
    }

    pub fn from_ipc_handle(handle: IpcHandle, content: Content) -> Result<Self> {
        if handle.content != content as u64 || handle.index >= SLOTS {
            return Err(Code::INVALID_HANDLE);
        }
        if handle.process == u64::from(std::process::id()) {
            return Err(Code::INVALID_CONTEXT);
        }
        let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
        // A stale handle may name any file of any process, which must not be opened.
        if !std::fs::metadata(&path)
            .is_ok_and(|it| it.ino() == handle.inode && it.len() == FILE_SIZE)
        {
            return Err(Code::INVALID_HANDLE);
        }
        Self::read(open_ticket(path, handle.index, libc::O_CLOEXEC)?, content)
            .filter(|ticket| ticket.identity == (handle.inode, handle.serial))
            .ok_or(Code::INVALID_HANDLE)
    }

    fn read(mut file: File, content: Content) -> Option<Self> {
        let metadata = file.metadata().ok().filter(|metadata| metadata.len() == FILE_SIZE)?;
        let position = file.stream_position().ok()?;
        let mut words = [[0; 8]; 5];
        file.read_exact_at(words.as_flattened_mut(), position).ok()?;
        let [magic, serial, size, device, rdma] = words.map(u64::from_le_bytes);
        (magic == content as u64).then_some(Self {
            file,
            index: position / RECORD_SIZE,
            identity: (metadata.ino(), serial),
            record: Record { size, device: device as usize, is_rdma_capable: rdma != 0 },
        })
    }

    /// The file, and where in it the slot's bytes start.
    pub fn place(&self) -> (&File, u64) {
        (&self.file, self.index * SLOT_SIZE)
    }
}
