//! The `VMMPOOL_*` settings, read once at first use.
//!
//! It reads the environment and calls no driver. Invariant: a bad value is an error that names its
//! variable, and is never taken for the default.

mod names;
pub mod units;

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use tracing_subscriber::filter::Targets;

use crate::abi::POOL_ERROR_INVALID_SETTING;
use crate::error::{Error, Result};
use units::{GIB, MIB, Size};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Never,
    Auto,
    Always,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub page_size: Option<u64>,
    pub reservation_size: Option<Size>,
    pub preallocate: Option<Size>,
    pub limit: Option<Size>,
    pub max_idle: Option<Size>,
    pub headroom: Option<Size>,
    pub idle_timeout: Option<Duration>,
    pub remap: When,
    pub stream_waits: When,
    pub fixed: bool,
    pub pool_malloc: bool,
    pub sanitize: bool,
    pub log: Option<Targets>,
    pub trace: Option<PathBuf>,
    pub oom_snapshot: Option<PathBuf>,
}

/// How one sort of value is read, and how to tell people what it accepts.
struct Form<T> {
    parse: fn(&str) -> Option<T>,
    accepted: &'static str,
}

/// What turns off a setting that is not a switch.
const OFF: [&str; 5] = ["off", "none", "no", "false", "silent"];

/// 0 might mean no limit, or no memory.
const LIMIT: Form<Size> = Form {
    parse: |text| (SHARE.parse)(text).filter(|size| size.of(GIB) > 0),
    accepted: "none, a size above 0 such as 512M, 2 GiB or 1.5gb, or a share of the device up to 100%, such as 80%",
};

const SHARE: Form<Size> = Form {
    parse: |text| units::size(text).filter(|size| !matches!(size, Size::Percent(p) if *p > 100.0)),
    accepted: "a size such as 512M, 2 GiB or 1.5gb, or a share of the device up to 100%, such as 80%",
};

const ADDRESSES: Form<Size> = Form {
    parse: |text| units::size(text).filter(|size| (1..1 << 47).contains(&size.of(GIB))),
    accepted: "a size above 0 and under 128 TiB, such as 64G or 1 TiB, or a multiple of the \
               device such as 800%",
};

const PAGE: Form<u64> = Form {
    parse: |text| match units::size(text)? {
        Size::Bytes(bytes) if bytes % (2 * MIB) == 0 && (1..=GIB).contains(&bytes) => Some(bytes),
        _ => None,
    },
    accepted: "a multiple of 2 MiB up to 1 GiB, such as 2M or 24 MiB",
};

const DURATION: Form<Duration> =
    Form { parse: units::duration, accepted: "a time with its unit, such as 500ms, 30s or 5min" };

const WHEN: Form<When> = Form {
    parse: |text| match text {
        "never" => Some(When::Never),
        "auto" => Some(When::Auto),
        "always" => Some(When::Always),
        _ => None,
    },
    accepted: "never, auto or always",
};

const SWITCH: Form<bool> = Form {
    parse: |text| match text {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    },
    accepted: "1, true, on or yes; or 0, false, off or no",
};

const FILTER: Form<Targets> = Form {
    // A misspelt level parses as the name of a target, and would silently log nothing.
    parse: |text| {
        let filter: Targets = text.replace(' ', "").parse().ok()?;
        let ours = filter.iter().any(|(target, _)| target.starts_with("vmmpool"));
        (ours || filter.default_level().is_some()).then_some(filter)
    },
    accepted: "off, error, warn, info, debug or trace, or a tracing filter such as vmmpool=debug",
};

/// Quotes and carriage returns come along from environment files.
fn word(value: &OsStr) -> String {
    value.to_string_lossy().trim().trim_matches(['"', '\'']).trim().to_ascii_lowercase()
}

impl<T> Form<T> {
    fn read(&self, name: &str, value: Option<OsString>) -> Result<Option<T>> {
        let value = value.unwrap_or_default();
        let text = word(&value);
        if text.is_empty() || text == "default" {
            return Ok(None);
        }
        (self.parse)(&text).map(Some).ok_or_else(|| not_understood(name, &value, self.accepted))
    }
}

/// A file's name keeps its case, and need not be UTF-8.
fn path(name: &str, value: Option<OsString>) -> Result<Option<PathBuf>> {
    let value = value.unwrap_or_default();
    let text = word(&value);
    match (SWITCH.parse)(&text) {
        Some(true) => Err(not_understood(name, &value, "the name of a file to write")),
        Some(false) => Ok(None),
        None if text.is_empty() || text == "default" || OFF.contains(&&*text) => Ok(None),
        None => {
            let trimmed = value.to_str().map(|text| text.trim().trim_matches(['"', '\'']).into());
            Ok(Some(trimmed.unwrap_or(value).into()))
        }
    }
}

fn not_understood(name: &str, value: &OsStr, accepted: &str) -> Error {
    Error::new(
        POOL_ERROR_INVALID_SETTING,
        format!("{name}={value:?} is not understood: give {accepted}"),
    )
}

impl Settings {
    /// Also says on standard error which variables only look like settings. That is no error, since
    /// a user's own scripts may have such a name.
    pub fn from_environment() -> Result<Self> {
        let warnings = names::warnings(std::env::vars_os().map(|(name, _)| name), &Self::names());
        warnings.iter().for_each(|line| drop(writeln!(std::io::stderr(), "{line}")));
        Self::read(std::env::var_os)
    }

    fn names() -> Vec<&'static str> {
        let mut names = Vec::new();
        let unset = Self::read(|name| {
            names.push(name);
            None
        });
        unset.map(|_| names).expect("no setting is required")
    }

    fn read(mut variable: impl FnMut(&'static str) -> Option<OsString>) -> Result<Self> {
        macro_rules! read {
            ($form:ident, $name:literal) => {
                $form.read($name, variable($name))?
            };
            ($form:ident or off, $name:literal) => {
                $form.read($name, variable($name).filter(|value| !OFF.contains(&&*word(value))))?
            };
        }
        Ok(Self {
            page_size: read!(PAGE, "VMMPOOL_PAGE_SIZE"),
            reservation_size: read!(ADDRESSES, "VMMPOOL_RESERVATION_SIZE"),
            preallocate: read!(SHARE or off, "VMMPOOL_PREALLOCATE"),
            limit: read!(LIMIT or off, "VMMPOOL_LIMIT"),
            max_idle: read!(SHARE or off, "VMMPOOL_MAX_IDLE"),
            headroom: read!(SHARE or off, "VMMPOOL_HEADROOM"),
            idle_timeout: read!(DURATION or off, "VMMPOOL_IDLE_TIMEOUT"),
            remap: read!(WHEN, "VMMPOOL_REMAP").unwrap_or(When::Auto),
            stream_waits: read!(WHEN, "VMMPOOL_STREAM_WAITS").unwrap_or(When::Auto),
            fixed: read!(SWITCH, "VMMPOOL_FIXED").unwrap_or(false),
            pool_malloc: read!(SWITCH, "VMMPOOL_POOL_MALLOC").unwrap_or(false),
            sanitize: read!(SWITCH, "VMMPOOL_SANITIZE").unwrap_or(false),
            log: read!(FILTER or off, "VMMPOOL_LOG"),
            trace: path("VMMPOOL_TRACE", variable("VMMPOOL_TRACE"))?,
            oom_snapshot: path("VMMPOOL_OOM_SNAPSHOT", variable("VMMPOOL_OOM_SNAPSHOT"))?,
        })
    }

    /// Whether memory is to be given back unasked.
    pub fn gives_back(&self) -> bool {
        self.max_idle.is_some() || self.headroom.is_some() || self.idle_timeout.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::read(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [
            ("512M", 512 * MIB),
            ("2 GiB", 2 * GIB),
            ("1.5gb", 1536 * MIB),
            (" \"4Gi\"\r", 4 * GIB),
            ("1048576", MIB),
            ("80%", 8 * GIB),
            ("12.5 %", 1280 * MIB),
        ] {
            let limit = with("VMMPOOL_LIMIT", text).unwrap().limit.unwrap();
            assert_eq!(limit.of(10 * GIB), bytes, "{text}");
        }
        assert_eq!(with("VMMPOOL_LIMIT", "").unwrap().limit, None);
    }

    #[test]
    fn a_bad_value_names_the_variable_and_the_accepted_forms() {
        for (name, text, hint) in [
            ("VMMPOOL_LIMIT", "0.8", "80%"),
            ("VMMPOOL_LIMIT", "1.0", "80%"),
            ("VMMPOOL_LIMIT", "1,5G", "1.5gb"),
            ("VMMPOOL_LIMIT", "80", "80%"),
            ("VMMPOOL_LIMIT", "0", "none"),
            ("VMMPOOL_TRACE", "1", "name of a file"),
            ("VMMPOOL_LIMIT", "-1", "512M"),
            ("VMMPOOL_LIMIT", "120%", "100%"),
            ("VMMPOOL_LIMIT", "99999999999T", "512M"),
            ("VMMPOOL_PAGE_SIZE", "3M", "multiple of 2 MiB"),
            ("VMMPOOL_RESERVATION_SIZE", "0", "above 0"),
            ("VMMPOOL_IDLE_TIMEOUT", "30", "30s"),
            ("VMMPOOL_REMAP", "maybe", "never, auto or always"),
            ("VMMPOOL_FIXED", "2", "true"),
            ("VMMPOOL_LOG", "degub", "vmmpool=debug"),
        ] {
            let message = with(name, text).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(hint), "{message}");
        }
    }

    #[test]
    fn a_setting_can_be_turned_off_by_name() {
        let unset = format!("{:?}", with("", "").unwrap());
        for name in [
            "LIMIT",
            "PREALLOCATE",
            "MAX_IDLE",
            "HEADROOM",
            "IDLE_TIMEOUT",
            "LOG",
            "TRACE",
            "OOM_SNAPSHOT",
        ] {
            for text in ["off", "None", "'false'"] {
                assert_eq!(format!("{:?}", with(&format!("VMMPOOL_{name}"), text).unwrap()), unset);
            }
        }
        assert_eq!(with("VMMPOOL_TRACE", "0").unwrap().trace, None);
        assert_eq!(with("VMMPOOL_PAGE_SIZE", "default").unwrap().page_size, None);
    }

    #[test]
    fn a_misspelled_name_is_reported_with_the_nearest_real_one() {
        let warnings = |name: &str| names::warnings([name.into()].into_iter(), &Settings::names());
        for (typed, meant) in [
            ("VMMPOOL_LIMT", "VMMPOOL_LIMIT"),
            ("VMMPOOL_LGO", "VMMPOOL_LOG"),
            ("vmmpool_limit", "VMMPOOL_LIMIT"),
            ("VMMPOOL_MEMORY_LIMIT", "VMMPOOL_LIMIT"),
            ("VMMPOOL_TIMEOUT", "VMMPOOL_IDLE_TIMEOUT"),
            ("VMMPOOL_PREALLOC", "VMMPOOL_PREALLOCATE"),
            ("VMMPOOL_MAXIDLE", "VMMPOOL_MAX_IDLE"),
        ] {
            let said = warnings(typed).concat();
            assert!(said.contains(typed) && said.ends_with(&format!("{meant}?")), "{said}");
        }
        assert_eq!(warnings("VMMPOOL_").len(), 1);
        for fine in ["VMMPOOL", "VMMPOOL_LIMIT", "_VMMPOOL_RUN_SOCKET", "PATH"] {
            assert!(warnings(fine).is_empty());
        }
    }

    #[test]
    fn words_and_times_ignore_case() {
        assert_eq!(with("VMMPOOL_REMAP", "Never").unwrap().remap, When::Never);
        assert!(with("VMMPOOL_FIXED", "TRUE").unwrap().fixed);
        let timeout = with("VMMPOOL_IDLE_TIMEOUT", "1.5 Min").unwrap().idle_timeout;
        assert_eq!(timeout, Some(Duration::from_secs(90)));
    }
}
