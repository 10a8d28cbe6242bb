//! One GPU: its context, its limits, its supply of pages and addresses, and its heaps.
//!
//! A warm call goes straight to a heap. Everything else is the device's: misses, trims, fences and
//! resets. It has two locks of its own. `supply` guards the pages, and is held over driver calls by a
//! miss or a trim, which first claims in a heap the addresses that it works on. `state` guards the
//! rest, and is never held over a driver call.
//!
//! Invariant: held bytes never grow past the device's limit, nor a heap's past its own.

mod address_map;
mod cache;
mod calls;
mod caught_reset;
mod config;
mod crowding;
mod exports;
mod fencing;
mod graph_heaps;
mod heaps;
mod idle_times;
mod index;
mod limits;
mod message;
mod miss;
mod polling;
mod release;
mod replacement;
mod reset;
mod sleep;
mod sleeping;
mod stats;
mod supply;
mod trade;
mod trim;
mod views;

use once_cell::sync::OnceCell;

pub use address_map::{AddressMap, HeapSummary, Region};
use caught_reset::Resetting;
use config::DeviceConfig;
pub use exports::Imported;
use heaps::Heaps;
pub use index::heap_of;
pub use limits::Budget;
use limits::Limits;
use replacement::Replacement;
pub use replacement::{ASYNC_TAG, Cached};
pub use sleep::{SleepOptions, Sleepers, sleep, wake};
pub use supply::DriverScope;
use supply::PageSupply;
pub use trim::TrimCause;

use crate::abi::POOL_ERROR_NOT_SUPPORTED;
use crate::config::Settings;
use crate::driver::{self, Context};
use crate::error::{Error, Result};
use crate::heap::{DEFAULT_NAME, DeviceShared, Heap, HeapId};
use crate::lock_free::GrowingArray;
use crate::pages::Pages;
use crate::sync::Lock;

pub struct Device {
    pub number: i32,
    pub default_heap: &'static Heap,
    pub replacement: Replacement,
    settings: &'static Settings,
    config: OnceCell<DeviceConfig>,
    shared: &'static DeviceShared,
    heap_slots: GrowingArray<Heap>,
    resetting: Resetting,
    supply: Lock<PageSupply>,
    state: Lock<DeviceState>,
}

struct DeviceState {
    /// The context that the blocks belong to, from the first miss until a reset.
    context: Option<&'static Context>,
    heaps: Heaps,
    limits: Limits,
    peers: Vec<i32>,
    /// Other devices that were current when a block was freed in a capture, and so may use it.
    capturing_devices: Vec<i32>,
    /// Freed in captures since the last device fence, which they wait for.
    unfenced_bytes: u64,
    unfenced_allowed: u64,
}

/// The memory that a trim or a wait is about.
#[derive(Clone, Copy)]
enum Extent {
    Device,
    Heap(&'static Heap),
}

impl Extent {
    fn covers(self, heap: &Heap) -> bool {
        match self {
            Self::Device => true,
            Self::Heap(own) => own.is(heap),
        }
    }
}

impl Device {
    /// It costs nothing on the GPU until it is used.
    pub fn new(number: i32, settings: &'static Settings) -> Self {
        let shared = DeviceShared::new(number, settings);
        let default_heap = Heap::new(HeapId::first(number, 0), DEFAULT_NAME, shared);
        let heap_slots = GrowingArray::new();
        heap_slots.set(0, default_heap);
        let state = DeviceState {
            context: None,
            heaps: Heaps::new(default_heap),
            limits: Limits::default(),
            peers: Vec::new(),
            capturing_devices: Vec::new(),
            unfenced_bytes: 0,
            unfenced_allowed: u64::MAX,
        };
        let supply = Lock::new(PageSupply::new(Pages::new(number, &shared.pages), shared));
        let (config, state) = (OnceCell::new(), Lock::new(state));
        let replacement = Replacement::default();
        Self {
            number,
            default_heap,
            replacement,
            settings,
            config,
            shared,
            heap_slots,
            resetting: Resetting::default(),
            supply,
            state,
        }
    }

    fn config(&self) -> Result<&DeviceConfig> {
        self.config.get_or_try_init(|| DeviceConfig::of(self.number, self.settings))
    }

    /// Those that may have memory, the default one first. With the supply locked, they stay the same.
    fn heaps_in(&self, extent: Extent) -> Vec<&'static Heap> {
        match extent {
            Extent::Device => self.state.lock().heaps.active().to_vec(),
            Extent::Heap(heap) => vec![heap],
        }
    }

    fn held_in(&self, extent: Extent) -> u64 {
        match extent {
            Extent::Device => self.held_bytes(),
            Extent::Heap(heap) => heap.pages.held(),
        }
    }

    pub fn enable_peer(&self, peer: i32) -> Result<()> {
        if peer == self.number {
            return Ok(());
        }
        if !driver::device::can_reach(peer, self.number)? {
            let message =
                format!("device {peer} cannot reach the memory of device {}", self.number);
            return Err(Error::new(POOL_ERROR_NOT_SUPPORTED, message));
        }
        self.notice_reset()?;
        let mut supply = self.supply.lock();
        supply.pages.add_peer(peer)?;
        self.state.lock().peers = supply.pages.peers().to_vec();
        Ok(())
    }

    pub fn peers(&self) -> Vec<i32> {
        self.state.lock().peers.clone()
    }

    pub fn has_peer(&self, peer: i32) -> bool {
        self.state.lock().peers.contains(&peer)
    }
}
