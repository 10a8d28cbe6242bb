//! Sizes as people type and read them.

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// The largest device that a job is replayed on. A replay takes time and memory for each page.
pub const MAX_DEVICE: u64 = 2048 * GIB;

/// Reads `512M`, `2 GiB` or `1.5gb`. As in the library's settings, units are powers of 1024.
pub fn parse(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit {
        "" | "b" => Some(0),
        "k" | "kb" | "ki" | "kib" => Some(10),
        "m" | "mb" | "mi" | "mib" => Some(20),
        "g" | "gb" | "gi" | "gib" => Some(30),
        "t" | "tb" | "ti" | "tib" => Some(40),
        _ => None,
    };
    let bytes = number.trim().parse::<f64>().ok().zip(shift).map(|(n, s)| n * (1u64 << s) as f64);
    match bytes {
        Some(bytes) if (MIB as f64..=MAX_DEVICE as f64).contains(&bytes) => Ok(bytes as u64),
        Some(_) => Err("a size is from 1 MiB to 2 TiB: give its unit, as in 24G".into()),
        None => Err("write a size such as 24G, 1.5 GiB or 512M".into()),
    }
}

/// The same, or `0`.
pub fn parse_or_zero(text: &str) -> Result<u64, String> {
    let number = text.trim_end_matches(char::is_alphabetic).trim();
    if number.parse() == Ok(0.0) { Ok(0) } else { parse(text) }
}

/// Such as `1.50 GiB`.
pub fn show(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}
