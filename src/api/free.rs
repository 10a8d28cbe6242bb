//! Freeing: finding the block's pool, and every fence that must complete before it is reused.

use std::cell::Cell;

use crate::driver::{Context, Current, Stream, code};
use crate::error::{Error, Result};
use crate::fence::keep_latest;
use crate::order::{self, Lease, Named, Route};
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
    // Only the long way records.
    if let Ok(named) = named
        && process.recorder.is_none()
        && let Some(lease) = Lease::find(named)
        && process.pools[lease.context.device as usize].free_leased(&lease, address)
    {
        return Ok(());
    }
    quiet_at_exit(named.and_then(|named| free_routed(address, named)))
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
    let (pool, block) = locate(address)?;
    let (mut release, mut first) = (Release::default(), true);
    // The capture in which the block may be used again.
    let mut reusing = None;
    for_each_route(pool, &block, named, |route| {
        let home = std::mem::take(&mut first);
        match route.graph() {
            Some((capture, fence)) if home && block.ties.born_in == Some(capture) => {
                (release.home, release.captured, reusing) = (fence, true, Some(capture));
                Ok(())
            }
            _ => fence(route, &block, home, &mut release),
        }
    })?;
    for user in &block.ties.streams {
        if let Some(route) = user.route()? {
            fence(&route, &block, false, &mut release)?;
        }
    }
    wait_for_graphs(&block, reusing, &mut release);
    process::recorder().inspect(|recorder| recorder.freed(address, Some(named.stream)));
    pool.free(&block, release)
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
            release.waits.extend(graph.map(|(_, fence)| fence));
            if graph.is_some_and(|(capture, _)| block.ties.born_in == Some(capture)) {
                return Ok(());
            }
            // The graph may never be launched, so its end does not cover work from before it.
            keep_latest(&mut release.waits, route.defer()?);
            // Nor does a fence on a stream that the capture forked to: the block's earlier work
            // is then on the stream that began it, which is most likely the block's own.
            if graph.is_some() && block.ties.born_in.is_none() && block.stream != route.stream {
                release.waits.extend(Route::defer_on(block.stream, block.context));
            }
        }
    }
    Ok(())
}

fn wait_for_graphs(block: &Block, except: Option<u64>, release: &mut Release) {
    for &(capture, fence) in &block.ties.graphs {
        if Some(capture) != except && !order::is_complete(fence) {
            release.captured = true;
            keep_latest(&mut release.waits, fence);
        }
    }
}

/// Another thread cannot name a per-thread stream, but the legacy stream orders after all of them.
fn reachable(stream: Stream) -> Stream {
    if stream.is_default() { Stream::LEGACY } else { stream }
}

pub fn free_sync(address: u64) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let (pool, block) = locate(address)?;
    quiet_at_exit(require_alive(pool, &block).and_then(|()| {
        // What was launched in a context that is not primary would not be waited for.
        let current = Current::get()?;
        if current != Current::NONE && !current.selects(block.context) {
            current.or_first()?;
        }
        pool.count_stall();
        order::synchronize(block.context)?;
        for peer in pool.peers() {
            order::synchronize(Context::primary(peer)?)?;
        }
        let mut release = Release::default();
        for user in &block.ties.streams {
            // A managed block may be in use on a device that is no peer.
            if let Some(route) = user.route()?.filter(|route| route.context.device != pool.device) {
                fence(&route, &block, false, &mut release)?;
            }
        }
        wait_for_graphs(&block, None, &mut release);
        process::recorder().inspect(|recorder| recorder.freed(address, None));
        pool.free(&block, release)
    }))
}

pub fn record_stream(address: u64, stream: Stream) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let (pool, block) = locate(address)?;
    for_each_route(pool, &block, Named::new(stream)?, |route| {
        let user =
            User { stream: reachable(stream), context: route.context, timeline: route.timeline() };
        pool.tie(&block, user, route.graph())
    })?;
    process::recorder().inspect(|recorder| recorder.used(address, stream));
    Ok(())
}
