//! Freeing a tensor, and the frees that are held back until a capture has ended.
//!
//! It frees through `api` and tells the accounts. An observer hears of a free before the address
//! can be reused. A tensor whose free fails stays active for good, and harms no other.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::accounts::Accounts;
use super::host;
use super::streams::{self, TorchStream};
use super::types::{Block, Observer};
use crate::device::{Device, heap_of};
use crate::driver::{Context, Stream};
use crate::error::Result;
use crate::heap::{FreedOn, Heap, WarmFree};
use crate::process::Process;
use crate::sync::Lock;
use crate::{api, process};

struct Free {
    block: Block,
    recorded: Vec<TorchStream>,
}

/// Frees, each list under the capturing stream that it waits for.
static HELD_BACK: Lock<Vec<(TorchStream, Vec<Free>)>> = Lock::new(Vec::new());
static ANY_HELD_BACK: AtomicBool = AtomicBool::new(false);

/// The pool's live tensor that starts at `address`.
pub fn find(address: u64) -> Result<Option<Block>> {
    Ok(find_with_marks(address)?.map(|(block, _)| block))
}

fn find_with_marks(address: u64) -> Result<Option<(Block, u64)>> {
    let found = api::find_block(address)?.filter(|(_, block)| block.label.is_tensor);
    Ok(found.map(|(device, block)| {
        (Block::of_tensor(device.number, address, &block.label), block.marks)
    }))
}

/// False if the address is not a tensor of the pool's.
#[inline(always)]
pub fn free(address: u64, observer: Option<&Observer>) -> Result<bool> {
    Ok((observer.is_none() && free_warm(address).is_some()) || free_in_steps(address, observer)?)
}

/// `None` if it takes `free_in_steps`, which also reports any failure.
#[inline(always)]
fn free_warm(address: u64) -> Option<()> {
    let (process, heap) = (process::started().ok()??, heap_of(address)?);
    let accounts = Accounts::unobserved(process.device_of(heap));
    let free = || api::free_warm(process, heap, address, FreedOn::Unknown, |label| label.is_tensor);
    match accounts.free_warm(free) {
        WarmFree::Done(_) => Some(()),
        WarmFree::Marked(context, marks) => free_marked(process, heap, address, context, marks),
        _ => None,
    }
}

/// Frees a tensor whose recorded streams all have marks of their own. `None` if it takes more than
/// an event on each. `free_in_steps` then deals with any capture or failure.
#[inline(never)]
fn free_marked(
    process: &'static Process,
    heap: &'static Heap,
    address: u64,
    context: &Context,
    marks: u64,
) -> Option<()> {
    if marks & streams::LISTED != 0 || host::may_be_capturing_anywhere() {
        return None;
    }
    let accounts = Accounts::unobserved(process.device_of(heap));
    let (mut first, mut others) = (None, Vec::new());
    for user in streams::marked(accounts.device, marks) {
        let fence = Some(user).filter(|user| user.context().is(context))?.fence().ok()??;
        others.extend(first.replace(fence));
    }
    let first = first?;
    accounts.free_marked(|| api::free_marked(process, heap, address, first, others)).then_some(())
}

#[cold]
#[inline(never)]
fn free_in_steps(address: u64, observer: Option<&Observer>) -> Result<bool> {
    let Some((block, marks)) = find_with_marks(address)? else { return Ok(false) };
    let accounts = Accounts::of(block.device, observer)?;
    if !accounts.request_free(&block) {
        return Ok(false);
    }
    let free = Free { block, recorded: streams::take_recorded(accounts.device, address, marks) };
    match free.capturing_user(accounts.device) {
        Some(user) => hold_back(user, free),
        None => free.carry_out(observer)?,
    }
    Ok(true)
}

impl Free {
    /// A stream that is in one of PyTorch's captures, and would have to take an event for this
    /// free. That would tie the tensor to the graph, where PyTorch has it back after the capture.
    fn capturing_user(&self, device: &Device) -> Option<TorchStream> {
        if self.recorded.is_empty() || !host::may_be_capturing_anywhere() {
            return None;
        }
        let stream = Stream::new(self.block.stream as _);
        let own = TorchStream {
            stream,
            device: self.block.device,
            is_own: streams::is_own(device, stream),
        };
        self.recorded.iter().copied().chain([own]).find(TorchStream::is_capturing)
    }

    fn carry_out(&self, observer: Option<&Observer>) -> Result<()> {
        let Block { address, device, .. } = self.block;
        let accounts = Accounts::of(device, observer)?;
        self.recorded.iter().try_for_each(|user| user.record_on(device, address))?;
        api::free_tensor(address)?;
        accounts.freed(&self.block);
        self.recorded.iter().for_each(|&user| streams::give_mark(accounts.device, user));
        Ok(())
    }
}

fn hold_back(capturing: TorchStream, free: Free) {
    let mut held_back = HELD_BACK.lock();
    match held_back.iter_mut().find(|(user, _)| *user == capturing) {
        Some((_, frees)) => frees.push(free),
        None => held_back.push((capturing, vec![free])),
    }
    ANY_HELD_BACK.store(true, Release);
}

#[inline(always)]
pub fn any_held_back() -> bool {
    ANY_HELD_BACK.load(Acquire)
}

/// Makes the frees that were held back for captures which have ended.
pub fn free_held_back(observer: Option<&Observer>) {
    if !any_held_back() {
        return;
    }
    let mut held_back = HELD_BACK.lock();
    let due: Vec<_> = held_back.extract_if(.., |(user, _)| !user.is_capturing()).collect();
    ANY_HELD_BACK.store(!held_back.is_empty(), Release);
    drop(held_back);
    for free in due.iter().flat_map(|(_, frees)| frees) {
        if let Err(error) = free.carry_out(observer) {
            host::warn_not_freed(&error.to_string());
        }
    }
}
