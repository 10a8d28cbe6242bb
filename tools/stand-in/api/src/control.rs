//! The stand-in's controls. `tools/stand-in/include/cudasim.h` describes each.

use std::ffi::{CStr, CString, c_char};
use std::time::Duration;

use libloading::Library;

use crate::types::{Error, Result, Stream};

/// As a latency: not until the host waits. As a size or a number of calls: without limit.
pub const FOREVER: u64 = u64::MAX;

/// `cudasim_counts_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub held_bytes: u64,
    pub peak_held_bytes: u64,
    pub handles: u64,
    pub mappings: u64,
    pub allocations: u64,
    pub reservations: u64,
    pub reserved_bytes: u64,
    pub events: u64,
    pub streams: u64,
    pub user_objects: u64,
    pub calls: u64,
    pub memory_calls: u64,
    pub synchronizations: u64,
    pub stalls: u64,
    pub injected_failures: u64,
    pub invalidated_captures: u64,
    pub modelled_memory_us: f64,
    pub modelled_event_us: f64,
}

/// `cudasim_transfers_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transfers {
    pub imported_handles: u64,
    pub imported_bytes: u64,
    pub imported_mapped_bytes: u64,
    pub ipc_mappings: u64,
    pub pinned_allocations: u64,
    pub pinned_bytes: u64,
    pub peak_pinned_bytes: u64,
    pub exports: u64,
    pub imports: u64,
    pub ipc_exports: u64,
    pub ipc_opens: u64,
    pub bytes_to_host: u64,
    pub bytes_to_device: u64,
}

function_table! {
    struct Controls {
        fn cudasim_set(*const c_char, u64);
        fn cudasim_get(*const c_char) -> u64;
        fn cudasim_advance(u64);
        fn cudasim_stream_latency(Stream, u64) -> i32;
        fn cudasim_finish(Stream) -> i32;
        fn cudasim_finish_all();
        fn cudasim_wait_device() -> i32;
        fn cudasim_wait_callbacks();
        fn cudasim_read(Stream, u64, usize) -> i32;
        fn cudasim_write(Stream, u64, usize) -> i32;
        fn cudasim_expect(Stream, u64, usize, u8) -> i32;
        fn cudasim_fail(*const c_char, u64, u64, i32);
        fn cudasim_clear_failures();
        fn cudasim_hold(*const c_char, u64);
        fn cudasim_wait_held(*const c_char, u64) -> i32;
        fn cudasim_release(*const c_char);
        fn cudasim_sticky_error(i32);
        fn cudasim_deinitialize();
        fn cudasim_counts(i32, *mut Counts);
        fn cudasim_transfers(i32, *mut Transfers);
        fn cudasim_calls(*const c_char) -> u64;
        fn cudasim_function(usize) -> *const c_char;
        fn cudasim_reset_counts();
    }
}

/// The controls of a loaded stand-in.
#[derive(Clone, Copy)]
pub struct Sim(Controls);

macro_rules! control {
    ($sim:ident.$name:ident($($arg:expr),*)) => {{
        let function = $sim.0.$name;
        // SAFETY: pointers among the arguments are to values that outlive the call.
        #[allow(clippy::macro_metavars_in_unsafe)]
        unsafe { function($($arg),*) }
    }};
}

fn c_name(name: &str) -> CString {
    CString::new(name).expect("a name has no NUL")
}

impl Sim {
    pub(crate) fn load(library: &'static Library) -> Option<Self> {
        Controls::load(library).ok().map(Self)
    }

    pub fn set(&self, name: &str, value: u64) {
        control!(self.cudasim_set(c_name(name).as_ptr(), value))
    }

    pub fn get(&self, name: &str) -> u64 {
        control!(self.cudasim_get(c_name(name).as_ptr()))
    }

    pub fn advance(&self, ticks: u64) {
        control!(self.cudasim_advance(ticks))
    }

    pub fn stream_latency(&self, stream: Stream, ticks: u64) -> Result {
        Error::check(control!(self.cudasim_stream_latency(stream, ticks)))
    }

    pub fn finish(&self, stream: Stream) -> Result {
        Error::check(control!(self.cudasim_finish(stream)))
    }

    pub fn finish_all(&self) {
        control!(self.cudasim_finish_all())
    }

    pub fn wait_device(&self) -> Result {
        Error::check(control!(self.cudasim_wait_device()))
    }

    pub fn wait_callbacks(&self) {
        control!(self.cudasim_wait_callbacks())
    }

    pub fn read(&self, stream: Stream, address: u64, size: usize) -> Result {
        Error::check(control!(self.cudasim_read(stream, address, size)))
    }

    pub fn write(&self, stream: Stream, address: u64, size: usize) -> Result {
        Error::check(control!(self.cudasim_write(stream, address, size)))
    }

    pub fn expect(&self, stream: Stream, address: u64, size: usize, value: u8) -> Result {
        Error::check(control!(self.cudasim_expect(stream, address, size, value)))
    }

    /// Fails `times` calls in a row, from the `nth` from now.
    pub fn fail(&self, function: &str, nth: u64, times: u64, error: Error) {
        control!(self.cudasim_fail(c_name(function).as_ptr(), nth, times, error.0))
    }

    pub fn clear_failures(&self) {
        control!(self.cudasim_clear_failures())
    }

    pub fn hold(&self, function: &str, calls: u64) {
        control!(self.cudasim_hold(c_name(function).as_ptr(), calls))
    }

    pub fn wait_held(&self, function: &str, timeout: Duration) -> bool {
        let milliseconds = u64::try_from(timeout.as_millis()).unwrap_or(FOREVER);
        control!(self.cudasim_wait_held(c_name(function).as_ptr(), milliseconds)) != 0
    }

    pub fn release(&self, function: &str) {
        control!(self.cudasim_release(c_name(function).as_ptr()))
    }

    /// `None` undoes it.
    pub fn sticky_error(&self, error: Option<Error>) {
        control!(self.cudasim_sticky_error(error.map_or(0, |error| error.0)))
    }

    pub fn deinitialize(&self) {
        control!(self.cudasim_deinitialize())
    }

    /// Of all devices together.
    pub fn counts(&self) -> Counts {
        self.device_counts(-1)
    }

    pub fn device_counts(&self, device: i32) -> Counts {
        let mut counts = Counts::default();
        control!(self.cudasim_counts(device, &raw mut counts));
        counts
    }

    /// Of all devices together.
    pub fn transfers(&self) -> Transfers {
        self.device_transfers(-1)
    }

    pub fn device_transfers(&self, device: i32) -> Transfers {
        let mut transfers = Transfers::default();
        control!(self.cudasim_transfers(device, &raw mut transfers));
        transfers
    }

    pub fn calls(&self, function: &str) -> u64 {
        control!(self.cudasim_calls(c_name(function).as_ptr()))
    }

    /// The name of every driver function, without suffixes.
    pub fn functions(&self) -> Vec<String> {
        (0..)
            .map(|index| control!(self.cudasim_function(index)))
            .take_while(|name| !name.is_null())
            .map(|name| {
                // SAFETY: the stand-in gives static C strings.
                unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
            })
            .collect()
    }

    pub fn reset_counts(&self) {
        control!(self.cudasim_reset_counts())
    }
}
