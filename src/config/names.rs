//! Variables that look like settings but are none.

use std::ffi::OsString;

const PREFIX: &str = "VMMPOOL_";

/// A warning for each of the `given` names that has the settings' prefix and is not `known`.
pub fn warnings(given: impl Iterator<Item = OsString>, known: &[&str]) -> Vec<String> {
    let unknown = given.map(|name| name.to_string_lossy().into_owned()).filter(|name| {
        let is_tuning = cfg!(feature = "sweep") && name.starts_with("VMMPOOL_TUNE_");
        name.to_ascii_uppercase().starts_with(PREFIX) && !known.contains(&&**name) && !is_tuning
    });
    let warn = |name: String| {
        let typed = &name.to_ascii_uppercase()[PREFIX.len()..];
        let likeness = |known: &&&str| strsim::sorensen_dice(typed, &known[PREFIX.len()..]);
        let distance = |known: &&&str| strsim::osa_distance(typed, &known[PREFIX.len()..]);
        // A slip of a letter or two is nearest by edits, and anything else by the parts in common.
        let slip = known.iter().min_by_key(distance).filter(|known| distance(known) <= 2);
        let nearest = slip.or(known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))));
        let nearest = nearest.expect("there are settings");
        format!("vmmpool: {name} is not a setting, and has no effect. Did you mean {nearest}?")
    };
    unknown.map(warn).collect()
}
