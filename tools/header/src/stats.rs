//! The files that repeat the fields of `pool_stats_t` for code that cannot walk a struct.

const NOTICE: &str = "Generated from `pool_stats_t` by `make header`: do not edit.";

/// Each file's path and text, for the struct as `header` declares it.
pub fn files(header: &str) -> Result<Vec<(&'static str, String)>, String> {
    let fields = field_names(header)?;
    Ok(vec![
        ("src/stats_fields.rs", library(&fields)),
        ("tools/cli/src/stats.rs", command(&fields)),
        ("python/vmmpool/_stats.py", python(&fields)),
        ("ruby/ext/vmmpool/stats_fields.h", ruby(&fields)),
    ])
}

/// Every file takes the struct for an array of `uint64_t`, so a field of another type is refused.
fn field_names(header: &str) -> Result<Vec<&str>, String> {
    let (body, _) = header
        .split_once("struct pool_stats_t {")
        .and_then(|(_, rest)| rest.split_once("} pool_stats_t;"))
        .ok_or("the header has no pool_stats_t")?;
    let is_code = |line: &&str| !line.is_empty() && !line.starts_with(['/', '*']);
    body.lines()
        .map(str::trim)
        .filter(is_code)
        .map(|line| {
            let name = line.strip_prefix("uint64_t ").and_then(|rest| rest.strip_suffix(';'));
            name.ok_or_else(|| format!("each field of pool_stats_t must be a uint64_t: {line}"))
        })
        .collect()
}

fn lines(fields: &[&str], line: impl Fn(&str) -> String) -> String {
    fields.iter().map(|name| line(name)).collect::<Vec<_>>().join("\n")
}

fn library(fields: &[&str]) -> String {
    let count = fields.len();
    let pairs = lines(fields, |name| format!("            (\"{name}\", self.{name}),"));
    format!(
        "//! The fields of `pool_stats_t` by name.
//!
//! {NOTICE}

use crate::abi::pool_stats_t;

impl pool_stats_t {{
    /// Each field's name and value, in the struct's order.
    pub(crate) fn fields(&self) -> [(&'static str, u64); {count}] {{
        [
{pairs}
        ]
    }}
}}
"
    )
}

fn command(fields: &[&str]) -> String {
    let members = lines(fields, |name| format!("    pub {name}: u64,"));
    format!(
        "//! {NOTICE}

use serde::{{Deserialize, Serialize}};

/// `pool_stats_t`, under its own names in JSON. The header describes each field.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stats {{
{members}
}}
"
    )
}

fn python(fields: &[&str]) -> String {
    let members = lines(fields, |name| format!("    {name}: int"));
    format!(
        r#""""{NOTICE}"""

from typing import TYPE_CHECKING


class Stats(dict[str, int]):
    """The fields of `pool_stats_t`, which vmmpool.h explains, by attribute and by key."""

    __module__ = "vmmpool"

{members}

    # A type checker that saw this would let a misspelt field pass.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> int:
            if name not in self:
                raise AttributeError(f"there is no statistic {{name!r}}")
            return self[name]
"#
    )
}

fn ruby(fields: &[&str]) -> String {
    let entries = lines(fields, |name| format!("X({name})"));
    format!("/* {NOTICE}\n * Define X(name) before including it. */\n{entries}\n")
}
