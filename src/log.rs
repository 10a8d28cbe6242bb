//! Logging to standard error, through a subscriber that only this library's events reach.
//!
//! It owns that subscriber. Invariant: a host's own subscriber is never replaced.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;

use once_cell::sync::OnceCell;
use tracing::field::Field;
use tracing::{Dispatch, Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

static OURS: OnceCell<Dispatch> = OnceCell::new();

pub fn start(filter: &Targets) {
    OURS.get_or_init(|| tracing_subscriber::registry().with(filter.clone()).with(Stderr).into());
}

/// Without `VMMPOOL_LOG`, events go to a Rust host's own subscriber if it has one.
pub fn scoped(emit: impl FnOnce()) {
    match OURS.get() {
        Some(dispatch) => tracing::dispatcher::with_default(dispatch, emit),
        None => emit(),
    }
}

/// `log!(debug, ...)` is `tracing::debug!(...)` on the library's subscriber. Users' filters name the
/// target, so it is fixed, and not the path of a module that may move.
macro_rules! log {
    ($level:ident, $($event:tt)+) => {
        $crate::log::scoped(|| tracing::$level!(target: "vmmpool::pool", $($event)+))
    };
}
pub(crate) use log;

/// The stock formatter keeps a thread-local buffer, and panics in thread-local destructors.
struct Stderr;

impl<S: Subscriber> Layer<S> for Stderr {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = format!("{} {}:", event.metadata().level(), event.metadata().target());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        line.push('\n');
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}
