//! Freeing: finding the block's pool, and every fence that must complete before it is reused.

use std::cell::Cell;

use crate::driver::{Context, Current, Stream, code};
use crate::error::{Error, Result};
use crate::fence::keep_latest;
use crate::ffi::types::POOL_ERROR_INVALID_POINTER;
use crate::order::{self, Lease, Named, Route};
use crate::pages::stale;
use crate::pool::{Block, Pool, Release, User};
use crate::process;

thread_local! {
    /// Where this thread last found a block, so that it seldom touches another device's lock.
    static LAST_DEVICE: Cell<usize> = const { Cell::new(0) };
}

#[inline(always)]
pub fn free(address: u64, stream: Stream) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let Some(process) = process::started()? else { return Err(Error::invalid_pointer(address)) };
    let named = Named::new(stream);
    let lease = named.as_ref().ok().and_then(|&named| Lease::find(named));
    // Only the long way records.
    if let Some(lease) = lease.filter(|_| process.recorder.is_none())
        && process.pools[lease.context.device as usize].free_at_once(Some(&lease), address)
    {
        return Ok(());
    }
    quiet_at_exit(named.and_then(|named| free_routed(address, named)))
}

/// `free` for a stream-bound block, which makes no driver call.
#[inline(always)]
pub fn free_bound(address: u64) -> Result<()> {
    match process::started()?.filter(|process| process.recorder.is_none()) {
        Some(process) if process.pools[LAST_DEVICE.get()].free_at_once(None, address) => Ok(()),
        _ => free(address, Stream::LEGACY),
    }
}

/// Once the driver has shut down there is nothing left to protect.
fn quiet_at_exit(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.is(code::DEINITIALIZED) { Ok(()) } else { Err(error) })
}

fn locate(address: u64) -> Result<(&'static Pool, Block)> {
    let pools = process::started()?.map_or(&[][..], |process| &process.pools);
    let first = LAST_DEVICE.get();
    let found = (first..pools.len()).chain(0..first).find_map(|device| {
        let block = pools[device].block(address)?;
        LAST_DEVICE.set(device);
        Some((&pools[device], block))
    });
    found.ok_or_else(|| Error::invalid_pointer(address))
}

/// Runs a free. If it names a block that a reset has taken, that address may be used again.
fn freeing(address: u64, free: impl FnOnce(&Pool, &Block) -> Result<()>) -> Result<()> {
    let result = locate(address).and_then(|(pool, block)| free(pool, &block));
    if result.as_ref().is_err_and(|error| error.status() == POOL_ERROR_INVALID_POINTER) {
        stale::remove(address);
    }
    result
}

/// Fails if a reset has taken the block.
fn require_alive(pool: &Pool, block: &Block) -> Result<()> {
    if pool.notice_reset()? { Err(Error::invalid_pointer(block.address)) } else { Ok(()) }
}

/// Calls `each` with every stream that `named` stands for in a call on `block`: first its own,
/// then, for a default stream, the current device's if that is a peer.
fn for_each_route(
    pool: &Pool,
    block: &Block,
    named: Named,
    mut each: impl FnMut(&Route) -> Result<()>,
) -> Result<()> {
    let mut each = |route: &Route| route.note_capture().and_then(|()| each(route));
    if !named.stream.is_default() {
        let route = Route::new(named, None)?;
        if route.context.device == pool.device && !route.context.is(block.context) {
            require_alive(pool, block)?;
        }
        return each(&route);
    }
    if !block.context.is_alive()? {
        require_alive(pool, block)?;
    }
    let here = named.current.selects(block.context) || named.current == Current::NONE;
    let current = if here { None } else { Some(named.current.or_first()?) };
    each(&Route::new(named, Some(block.context))?)?;
    match current.filter(|current| pool.peers().contains(&current.device)) {
        Some(peer) => each(&Route::new(named, Some(peer))?),
        None => Ok(()),
    }
}

#[inline(never)]
fn free_routed(address: u64, named: Named) -> Result<()> {
    freeing(address, |pool, block| {
        let mut release = Release::default();
        // The capture in which the block may be used again.
        let mut reusing = None;
        if let Some(home) = block.home {
            (release.home, release.captured) = (home.defer(), home.is_graph());
            if home.is_graph() {
                // One graph's output may be the input of another that is being captured.
                release.waits = order::open_graphs(block.context, Some(home))?;
            }
        } else {
            let mut first = true;
            for_each_route(pool, block, named, |route| {
                let home = std::mem::take(&mut first);
                match route.graph() {
                    Some((capture, fence)) if home && block.ties.born_in == Some(capture) => {
                        (release.home, release.captured, reusing) = (fence, true, Some(capture));
                        Ok(())
                    }
                    _ => fence(route, block, home, &mut release),
                }
            })?;
        }
        for user in &block.ties.streams {
            if let Some(route) = user.route()? {
                fence(&route, block, false, &mut release)?;
            }
            // Asked anew, since a capture may have begun during the record.
            if let Some(route) = release.captured.then(|| user.route()).transpose()?.flatten() {
                match user.timeline {
                    Some(_) => route.watch_capture()?,
                    None => route.note_capture()?,
                }
            }
        }
        let stream = if block.home.is_some() { block.stream } else { named.stream };
        finish(pool, block, Some(stream), reusing, release)
    })
}

/// Adds what the block must wait for on one stream. `home` is the stream that frees it.
fn fence(route: &Route, block: &Block, home: bool, release: &mut Release) -> Result<()> {
    match route.fence(block.freed)? {
        Some(fence) if home => release.home = fence,
        // The home fence was taken in this same call.
        Some(fence) if fence.timeline == release.home.timeline => {}
        Some(fence) => keep_latest(&mut release.waits, fence),
        None => {
            release.captured = true;
            let graph = route.graph();
            match graph {
                Some((_, fence)) => release.waits.push(fence),
                // The legacy stream orders after the blocking one that captures, whichever it is.
                None if route.stream == Stream::LEGACY => {
                    release.waits.extend(order::open_graphs(route.context, None)?);
                }
                None => {}
            }
            // Work from before the capture may be on any stream, as CUDA does not tell where a
            // capture began, and a graph that is never launched covers none of it.
            if graph.is_none_or(|(capture, _)| block.ties.born_in != Some(capture)) {
                release.unfenced_on.push(route.context.device);
            }
        }
    }
    Ok(())
}

/// `stream` is for the trace, and `reusing` is the capture in which the block may be used again.
fn finish(
    pool: &Pool,
    block: &Block,
    stream: Option<Stream>,
    reusing: Option<u64>,
    mut release: Release,
) -> Result<()> {
    if !release.unfenced_on.is_empty() {
        let device = order::device_timeline(block.context).defer();
        let home = std::mem::replace(&mut release.home, device);
        keep_latest(&mut release.waits, home);
    }
    for &(capture, fence) in &block.ties.graphs {
        if Some(capture) != reusing && !order::is_complete(fence) {
            release.captured = true;
            keep_latest(&mut release.waits, fence);
        }
    }
    process::recorder().inspect(|recorder| recorder.freed(block.address, stream));
    pool.free(block, release)
}

/// Another thread cannot name a per-thread stream, but the legacy stream orders after all of them.
fn reachable(stream: Stream) -> Stream {
    if stream.is_default() { Stream::LEGACY } else { stream }
}

pub fn free_sync(address: u64) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    quiet_at_exit(freeing(address, |pool, block| {
        require_alive(pool, block)?;
        // What was launched in a context that is not primary would not be waited for.
        let current = Current::get()?;
        if current != Current::NONE && !current.selects(block.context) {
            current.or_first()?;
        }
        pool.count_stall();
        order::synchronize(block.context, &pool.fenced_devices())?;
        let mut release = Release::default();
        if let Some(graph) = block.home.filter(|home| home.is_graph()) {
            (release.home, release.captured) = (graph.defer(), true);
        }
        for user in &block.ties.streams {
            // A managed block may be in use on a device that is no peer.
            if let Some(route) = user.route()?.filter(|route| route.context.device != pool.device) {
                fence(&route, block, false, &mut release)?;
            }
        }
        finish(pool, block, None, None, release)
    }))
}

pub fn record_stream(address: u64, stream: Stream) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let (pool, block) = locate(address)?;
    for_each_route(pool, &block, Named::new(stream)?, |route| tie(pool, &block, route))?;
    process::recorder().inspect(|recorder| recorder.used(address, stream));
    Ok(())
}

/// `record_stream` with the legacy stream of each device that is at work.
pub fn record_every_default_stream(address: u64) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let (pool, block) = locate(address)?;
    for device in 0..Context::devices() {
        if let Some(context) = Context::if_active(device)? {
            tie(pool, &block, &Route::new(Named::new(Stream::LEGACY)?, Some(context))?)?;
        }
    }
    process::recorder().inspect(|recorder| recorder.used(address, Stream::LEGACY));
    Ok(())
}

fn tie(pool: &Pool, block: &Block, route: &Route) -> Result<()> {
    let (stream, timeline) = (reachable(route.stream), route.timeline());
    pool.tie(block, User { stream, context: route.context, timeline }, route.graph())
}
