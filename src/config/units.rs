//! Sizes and durations as people type and read them.

use std::fmt;
use std::time::Duration;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A size that may depend on the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Bytes(u64),
    Percent(f64),
}

impl Size {
    pub fn of(self, device_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (device_bytes as f64 * percent / 100.0) as u64,
        }
    }
}

/// Splits `1.5 gb` into its number and its unit.
fn split(text: &str) -> Option<(f64, &str)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim_start()))
}

/// Every unit is a power of 1024, as it is wherever GPU memory is sold. `text` is lower case.
pub fn size(text: &str) -> Option<Size> {
    let (number, unit) = split(text)?;
    let scale = match unit {
        "%" => return Some(Size::Percent(number)),
        "" | "b" | "bytes" if number.fract() == 0.0 => 1,
        "k" | "kb" | "ki" | "kib" => KIB,
        "m" | "mb" | "mi" | "mib" => MIB,
        "g" | "gb" | "gi" | "gib" => GIB,
        "t" | "tb" | "ti" | "tib" => GIB * KIB,
        _ => return None,
    };
    let bytes = number * scale as f64;
    // A bare 0.8 or 80 may be a share of the device, or gigabytes; it surely does not mean bytes.
    let ambiguous = unit.is_empty() && (text.contains('.') || (1.0..MIB as f64).contains(&bytes));
    (bytes < 2f64.powi(60) && !ambiguous).then_some(Size::Bytes(bytes as u64))
}

/// The unit is required: a bare number could be seconds or milliseconds.
pub fn duration(text: &str) -> Option<Duration> {
    let (number, unit) = split(text)?;
    let seconds = match unit {
        "ms" => 0.001,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(number * seconds).ok()
}

/// Shows a number of bytes in the largest unit that suits it.
pub struct Shown(pub u64);

impl fmt::Display for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")].iter().find(|(unit, _)| self.0 >= *unit) {
            Some((unit, name)) => write!(f, "{:.2} {name}", self.0 as f64 / *unit as f64),
            None => write!(f, "{} bytes", self.0),
        }
    }
}
