//! The controls. `include/cudasim.h` describes each.

use std::collections::BTreeSet;
use std::ffi::{CString, c_char};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::arguments::{In, Out};
use super::functions;
use crate::entry::{base_name, faults, process, thread};
use crate::error::{Result, to_c};
use crate::memory::Usage;
use crate::model::{Locked, Tally, Work, device_index, lock, synchronize, wait_for_callbacks};
use crate::settings::{self, Setting};

const MEMORY_CALLS: [&str; 10] = [
    "cuMemAddressReserve",
    "cuMemAddressFree",
    "cuMemCreate",
    "cuMemRelease",
    "cuMemMap",
    "cuMemUnmap",
    "cuMemSetAccess",
    "cuMemAlloc",
    "cuMemAllocManaged",
    "cuMemFree",
];

/// `cudasim_counts_t`.
#[repr(C)]
struct Counts {
    held_bytes: u64,
    peak_held_bytes: u64,
    handles: u64,
    mappings: u64,
    allocations: u64,
    reservations: u64,
    reserved_bytes: u64,
    events: u64,
    streams: u64,
    user_objects: u64,
    calls: u64,
    memory_calls: u64,
    synchronizations: u64,
    stalls: u64,
    injected_failures: u64,
    invalidated_captures: u64,
    modelled_memory_us: f64,
    modelled_event_us: f64,
}

/// `cudasim_transfers_t`.
#[repr(C)]
struct Transfers {
    imported_handles: u64,
    imported_bytes: u64,
    imported_mapped_bytes: u64,
    ipc_mappings: u64,
    pinned_allocations: u64,
    pinned_bytes: u64,
    peak_pinned_bytes: u64,
    exports: u64,
    imports: u64,
    ipc_exports: u64,
    ipc_opens: u64,
    bytes_to_host: u64,
    bytes_to_device: u64,
}

fn usage(driver: &Locked, device: i32) -> Usage {
    settings::load();
    match device_index(device) {
        Ok(index) => driver.memory.devices[index],
        Err(_) if device == -1 => driver.memory.total,
        Err(_) => stop!("counts were asked for, but there is no device {device}"),
    }
}

fn text(name: &In<c_char>) -> &str {
    name.text().unwrap_or_else(|_| stop!("a control was given a name that is null or not UTF-8"))
}

/// The base name of a known function, or "*".
fn known(name: &str) -> &'static str {
    let mut names = functions().map(|function| function.name()).chain([faults::ANY]);
    names
        .find(|&known| known == base_name(name))
        .unwrap_or_else(|| stop!("no driver function is named {name:?}"))
}

fn calls(is_meant: impl Fn(&str) -> bool) -> u64 {
    // Most are never called, and are spared the work on their names.
    functions()
        .map(|function| (function, function.calls.load(Relaxed)))
        .filter(|&(function, calls)| calls > 0 && is_meant(function.name()))
        .map(|(_, calls)| calls)
        .sum()
}

/// For the controls that act like a driver call, and fail when any would.
fn like_a_call(name: &'static str, body: impl FnOnce(Locked) -> Result) -> i32 {
    thread::enter(name);
    to_c(process::check().and_then(|()| body(lock())))
}

fn progress(step: impl FnOnce(&mut Locked)) {
    let mut driver = lock();
    step(&mut driver);
    driver.wake_callbacks();
}

/// Reads `CUDASIM_FAIL`, and says whether it was set.
pub fn add_failures_from_environment() -> bool {
    let Some(text) = settings::variable_text("CUDASIM_FAIL") else {
        return false;
    };
    for failure in text.split(',') {
        let (function, numbers) = failure.split_once(':').unwrap_or((failure, ""));
        let numbers: Option<Vec<u64>> = numbers.split(':').map(settings::parse).collect();
        let (nth, code, times) = match numbers.as_deref() {
            Some(&[nth, code]) => (nth, code, 1),
            Some(&[nth, code, times]) => (nth, code, times),
            _ => stop!(
                "CUDASIM_FAIL has {failure:?}; give function:nth:code or function:nth:code:times"
            ),
        };
        faults::fail(known(function.trim()), nth, times, code as i32);
    }
    true
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_set(name: In<c_char>, value: u64) {
    let setting = Setting::named(text(&name));
    if setting.is_fixed_by_init() && process::is_initialized() && setting.get() != value {
        stop!("{} cannot change after cuInit", text(&name));
    }
    setting.set(value);
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_get(name: In<c_char>) -> u64 {
    Setting::named(text(&name)).get()
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_advance(ticks: u64) {
    progress(|driver| driver.time.advance(ticks));
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_stream_latency(stream: u64, ticks: u64) -> i32 {
    like_a_call("cudasim_stream_latency", |mut driver| {
        let line = driver.line(stream)?;
        driver.streams.lines[line].latency = Some(ticks);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_finish(stream: u64) -> i32 {
    like_a_call("cudasim_finish", |mut driver| {
        let line = driver.line(stream)?;
        driver.stream_clock(line).finish(&mut driver.time);
        driver.wake_callbacks();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_finish_all() {
    progress(|driver| driver.time.finish_all());
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_wait_device() -> i32 {
    like_a_call("cudasim_wait_device", |driver| {
        let clock = driver.context_clock(driver.current()?);
        drop(synchronize(driver, &clock));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_wait_callbacks() {
    wait_for_callbacks();
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_read(stream: u64, address: u64, size: u64) -> i32 {
    like_a_call("cudasim_read", |mut driver| {
        driver.submit(stream, Work::Touch { address, size, is_write: false })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_write(stream: u64, address: u64, size: u64) -> i32 {
    like_a_call("cudasim_write", |mut driver| {
        driver.submit(stream, Work::Touch { address, size, is_write: true })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_expect(stream: u64, address: u64, size: u64, value: u8) -> i32 {
    like_a_call("cudasim_expect", |mut driver| {
        driver.submit(stream, Work::Expect { address, size, value })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_fail(function: In<c_char>, nth: u64, times: u64, code: i32) {
    faults::fail(known(text(&function)), nth, times, code);
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_clear_failures() {
    faults::clear_failures();
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_hold(function: In<c_char>, calls: u64) {
    faults::hold(known(text(&function)), calls);
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_wait_held(function: In<c_char>, timeout_ms: u64) -> i32 {
    faults::wait_held(known(text(&function)), Duration::from_millis(timeout_ms)).into()
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_release(function: In<c_char>) {
    faults::release(known(text(&function)));
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_sticky_error(code: i32) {
    process::set_sticky_error(code);
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_deinitialize() {
    process::deinitialize();
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_counts(device: i32, out: Out<Counts>) {
    let driver = lock();
    let usage = usage(&driver, device);
    let (reservations, reserved_bytes) = driver.memory.reserved();
    out.offer(Counts {
        held_bytes: usage.held,
        peak_held_bytes: usage.peak_held,
        handles: usage.handles,
        mappings: usage.mappings,
        allocations: usage.allocations,
        reservations,
        reserved_bytes,
        events: driver.events.len() as u64,
        streams: driver.streams.created() as u64,
        user_objects: (driver.objects.len() + driver.callbacks.destructors_to_come()) as u64,
        calls: calls(|_| true),
        memory_calls: calls(|name| MEMORY_CALLS.contains(&name)),
        synchronizations: driver.tally.synchronizations,
        stalls: driver.tally.stalls,
        injected_failures: faults::INJECTED.load(Relaxed),
        invalidated_captures: driver.tally.invalidated_captures,
        modelled_memory_us: driver.memory.modelled_us,
        modelled_event_us: driver.tally.event_us,
    });
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_transfers(device: i32, out: Out<Transfers>) {
    let driver = lock();
    let (usage, transfers) = (usage(&driver, device), driver.memory.transfers);
    out.offer(Transfers {
        imported_handles: usage.imported_handles,
        imported_bytes: usage.imported_bytes,
        imported_mapped_bytes: usage.imported_mapped_bytes,
        ipc_mappings: usage.ipc_mappings,
        pinned_allocations: usage.pinned_allocations,
        pinned_bytes: usage.pinned_bytes,
        peak_pinned_bytes: usage.peak_pinned_bytes,
        exports: transfers.exports,
        imports: transfers.imports,
        ipc_exports: transfers.ipc_exports,
        ipc_opens: transfers.ipc_opens,
        bytes_to_host: transfers.bytes_to_host,
        bytes_to_device: transfers.bytes_to_device,
    });
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_calls(function: In<c_char>) -> u64 {
    let wanted = known(text(&function));
    calls(|name| wanted == faults::ANY || name == wanted)
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_function(index: usize) -> *const c_char {
    static NAMES: LazyLock<Vec<CString>> = LazyLock::new(|| {
        let names: BTreeSet<_> = functions().map(|function| function.name()).collect();
        names.into_iter().filter_map(|name| CString::new(name).ok()).collect()
    });
    NAMES.get(index).map_or(std::ptr::null(), |name| name.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_reset_counts() {
    let mut driver = lock();
    driver.tally = Tally::default();
    driver.memory.reset_counts();
    faults::INJECTED.store(0, Relaxed);
    functions().for_each(|function| function.calls.store(0, Relaxed));
}
