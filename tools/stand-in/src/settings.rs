//! The settings of `cudasim.h`, from the environment and from `cudasim_set`.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub const FOREVER: u64 = u64::MAX;
pub const MAX_DEVICES: usize = 16;

pub struct Setting {
    name: &'static str,
    value: AtomicU64,
    max: u64,
}

macro_rules! settings {
    ($($ident:ident $name:literal = $default:expr, at most $max:expr;)*) => {
        $(pub static $ident: Setting =
            Setting { name: $name, value: AtomicU64::new($default), max: $max };)*
        static ALL: &[&Setting] = &[$(&$ident),*];
    };
}

settings! {
    DEVICES "devices" = 1, at most MAX_DEVICES as u64;
    CAPACITY "capacity" = 80 << 30, at most 1 << 44;
    GRANULARITY "granularity" = 2 << 20, at most 1 << 30;
    RECOMMENDED_GRANULARITY "recommended_granularity" = 0, at most 1 << 30;
    VMM "vmm" = 1, at most 1;
    POSIX_FD "posix_fd" = 1, at most 1;
    POSIX_FD_FAILS "posix_fd_fails" = 0, at most 1;
    RDMA "rdma" = 1, at most 1;
    RDMA_VMM "rdma_vmm" = 1, at most 1;
    RDMA_FAILS "rdma_fails" = 0, at most 1;
    PINNED_CAPACITY "pinned_capacity" = FOREVER, at most FOREVER;
    MANAGED "managed" = 1, at most 1;
    OVERSUBSCRIBE "oversubscribe" = 1, at most 2;
    UNREPORTED "unreported" = 0, at most FOREVER;
    MAX_RESERVATION "max_reservation" = FOREVER, at most FOREVER;
    PEER "peer" = 1, at most 1;
    BYTES "bytes" = 0, at most 1;
    GARBAGE "garbage" = 0xdb, at most 0xff;
    LATENCY "latency" = 0, at most FOREVER;
    RACES "races" = 1, at most 1;
    FREE_WAITS "free_waits" = 0, at most 1;
    STRICT "strict" = 1, at most 1;
    EXIT_TEARDOWN "exit_teardown" = 1, at most 1;
}

impl Setting {
    pub fn named(name: &str) -> &'static Self {
        load();
        ALL.iter().find(|setting| setting.name == name).unwrap_or_else(|| {
            let names: Vec<_> = ALL.iter().map(|setting| setting.name).collect();
            stop!("no setting is named {name:?}; there are {}", names.join(", "))
        })
    }

    pub fn get(&self) -> u64 {
        self.value.load(Relaxed)
    }

    pub fn is_on(&self) -> bool {
        self.get() != 0
    }

    pub fn is_fixed_by_init(&self) -> bool {
        matches!(self.name, "devices" | "granularity" | "exit_teardown")
    }

    pub fn set(&self, value: u64) {
        if value > self.max {
            stop!("{} is {value}, and can be at most {}", self.name, self.max);
        }
        if self.name == "granularity" && (!value.is_power_of_two() || value < 4096) {
            stop!("granularity is {value}, and must be a power of two from 4096 up");
        }
        if self.name == "recommended_granularity" && value != 0 && !value.is_power_of_two() {
            stop!("recommended_granularity is {value}, and must be 0 or a power of two");
        }
        self.value.store(value, Relaxed);
    }
}

/// Reads the environment, the first time.
pub fn load() {
    static LOADED: Once = Once::new();
    LOADED.call_once(|| {
        for setting in ALL {
            let variable = format!("CUDASIM_{}", setting.name.to_uppercase());
            let Some(text) = variable_text(&variable) else {
                continue;
            };
            setting.set(parse(&text).unwrap_or_else(|| {
                stop!(
                    "{variable} is {text:?}; give a number, a size such as 4G, on, off or forever"
                )
            }));
        }
    });
}

/// A variable's value, unless it is unset or blank.
pub fn variable_text(variable: &str) -> Option<String> {
    let text = std::env::var_os(variable)?.to_string_lossy().trim().to_owned();
    (!text.is_empty()).then_some(text)
}

pub fn parse(text: &str) -> Option<u64> {
    let text = text.trim().to_lowercase();
    match text.as_str() {
        "on" | "true" | "yes" => return Some(1),
        "off" | "false" | "no" => return Some(0),
        "forever" => return Some(FOREVER),
        _ => {}
    }
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale: u64 = match unit {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return None,
    };
    match number.trim().parse::<u64>() {
        Ok(whole) => whole.checked_mul(scale),
        Err(_) => {
            let fraction = number.trim().parse::<f64>().ok()?;
            (fraction >= 0.0 && scale > 1).then_some((fraction * scale as f64) as u64)
        }
    }
}
