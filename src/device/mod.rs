//! One device's pool. It joins `blocks`, `pages` and `order`.
//!
//! It has two locks. `state` guards the blocks; a warm call takes only that, and nobody holds it
//! over a driver call. `backing` guards the pages; a miss or a trim holds it while it maps, having
//! first claimed under `state` the addresses that it works on.

mod ages;
mod bound;
mod device;
mod fencing;
mod idle;
mod limits;
mod message;
mod miss;
mod parked;
mod reclaim;
mod request;
mod reset;
mod state;
mod stats;
mod survey;
mod tuning;
mod warm;

use std::sync::Arc;

use once_cell::sync::OnceCell;

use crate::blocks::NodeId;
use crate::config::Settings;
use crate::driver;
use crate::error::{Error, Result};
use crate::fence::Fence;
use crate::ffi::types::POOL_ERROR_NOT_SUPPORTED;
use crate::pages::{Pages, Tally};
use crate::sync::Lock;
use device::Shape;
pub use idle::Tidier;
pub use limits::Budget;
pub use request::{Kind, Options};
use state::State;
pub use state::User;
pub use survey::{Region, Survey};
pub use warm::{Block, Release};

pub struct Pool {
    pub device: i32,
    settings: &'static Settings,
    shape: OnceCell<Shape>,
    state: Lock<State>,
    backing: Lock<Backing>,
    tally: Arc<Tally>,
}

/// What only misses and trims touch.
struct Backing {
    pages: Pages,
    /// Old addresses of pages, one node a page, each with the fence that its unmap waits for.
    retiring: Vec<(NodeId, Fence)>,
    /// Moves that may still be made only to keep held memory down.
    move_budget: f64,
    /// The driver has refused a reservation this large, and slabs serve until a trim or a shortage.
    /// It is 0 once mapping has failed where slabs may work.
    refused_reservation: u64,
    /// The driver has given more than `cuMemGetInfo` called free, and has refused nothing since.
    estimate_is_low: bool,
    /// Idle bytes that shared their pages and slabs with live blocks, at the last look.
    holes: u64,
    preallocated: bool,
    ages: ages::Ages,
}

impl Backing {
    fn new(pages: Pages) -> Self {
        Self {
            pages,
            retiring: Vec::new(),
            move_budget: 0.0,
            refused_reservation: u64::MAX,
            estimate_is_low: false,
            holes: 0,
            preallocated: false,
            ages: ages::Ages::default(),
        }
    }
}

impl Pool {
    pub fn new(device: i32, settings: &'static Settings) -> Self {
        let tally = Arc::new(Tally::default());
        let backing = Lock::new(Backing::new(Pages::new(device, tally.clone())));
        let state = Lock::new(State::new(device, settings));
        Self { device, settings, shape: OnceCell::new(), state, backing, tally }
    }

    fn shape(&self) -> Result<&Shape> {
        self.shape.get_or_try_init(|| Shape::of(self.device, self.settings))
    }

    pub fn enable_peer(&self, peer: i32) -> Result<()> {
        if peer == self.device {
            return Ok(());
        }
        if !driver::device::can_reach(peer, self.device)? {
            let message =
                format!("device {peer} cannot reach the memory of device {}", self.device);
            return Err(Error::new(POOL_ERROR_NOT_SUPPORTED, message));
        }
        self.notice_reset()?;
        let mut backing = self.backing.lock();
        backing.pages.add_peer(peer)?;
        self.state.lock().peers = backing.pages.peers().to_vec();
        Ok(())
    }

    pub fn fenced_devices(&self) -> Vec<i32> {
        self.state.lock().fenced_devices()
    }

    pub fn peers(&self) -> Vec<i32> {
        self.state.lock().peers.clone()
    }
}
