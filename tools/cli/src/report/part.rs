//! One device of one file, as a report lists it.

use anyhow::{Result, ensure};
use vmmpool_cli::input::{File, Input};
use vmmpool_cli::state::State;

use super::finding::Finding;
use super::{state, verdict};
use crate::dry_run::Method;

pub struct Part {
    /// The file's name in its folder or archive.
    pub member: Option<String>,
    pub content: Content,
}

pub enum Content {
    Pool(Box<Finding>),
    PyTorch(State),
}

impl Part {
    pub fn of_each_device(file: &File, input: Input, method: &Method) -> Result<Vec<Self>> {
        let pool = |finding| Content::Pool(Box::new(finding));
        let contents: Vec<_> = match input {
            Input::History(traces) => {
                let traces = method.select(traces)?.into_iter();
                let findings = traces.map(|trace| Finding::of_trace(&trace, method).map(pool));
                findings.collect::<Result<_>>()?
            }
            Input::Snapshot(snapshot) => {
                Finding::of_snapshot(snapshot, method)?.into_iter().map(pool).collect()
            }
            Input::State(mut states) => {
                ensure!(
                    method.capacity.is_none(),
                    "--capacity needs a history, and this snapshot has none: leave it out to see \
                     the state"
                );
                states.retain(|state| method.device.is_none_or(|device| device == state.device));
                ensure!(!states.is_empty(), "--device names no device of this snapshot");
                states.into_iter().map(Content::PyTorch).collect()
            }
        };
        let part = |content| Self { member: file.member.clone(), content };
        Ok(contents.into_iter().map(part).collect())
    }

    /// Such as `device 0` or `rank3.pickle, device 3`.
    pub fn label(&self, device_word: &str) -> String {
        let device = match &self.content {
            Content::Pool(finding) => finding.device,
            Content::PyTorch(state) => state.device,
        };
        match &self.member {
            Some(member) => format!("{member}, device {device}"),
            None => format!("{device_word} {device}"),
        }
    }

    pub fn headline(&self) -> String {
        match &self.content {
            Content::Pool(finding) => verdict::judge(finding).headline,
            Content::PyTorch(state) => state::headline(state),
        }
    }

    /// The figure that ranks are compared by, and its name.
    pub fn need(&self) -> (u64, &'static str) {
        match &self.content {
            Content::Pool(finding) => match &finding.history {
                Some(history) => match history.search.smallest_device_bytes {
                    Some(bytes) => (bytes, "smallest device"),
                    None => (history.peak_live_bytes, "peak live"),
                },
                None => (finding.pool.stats.held_bytes, "held"),
            },
            Content::PyTorch(state) => (state.reserved_bytes(), "reserved"),
        }
    }

    /// The greater, the worse.
    pub fn severity(&self) -> impl Ord + use<> {
        let (fails, died) = match &self.content {
            Content::Pool(finding) => (
                finding.failure.is_some(),
                finding.history.as_ref().is_some_and(|history| history.death.is_some()),
            ),
            Content::PyTorch(_) => (false, false),
        };
        (fails, died, self.need().0)
    }
}
