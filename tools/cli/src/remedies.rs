//! What each remedy would save a job that ran on one of PyTorch's own allocators.

use anyhow::Result;
use serde::Serialize;
use vmmpool_cli::model;
use vmmpool_cli::size::{MIB, show};
use vmmpool_cli::trace::{TorchAllocator, Trace};

use crate::room::Room;

const SETTING: &str = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True";

/// These are the names in `--json`.
#[derive(Serialize)]
pub struct Remedies {
    /// The smallest device under the job's own allocator, by the model.
    unchanged_bytes: u64,
    /// Best first.
    options: Vec<Remedy>,
    advice: Choice,
    #[serde(skip)]
    allocator: TorchAllocator,
    #[serde(skip)]
    live_bytes: u64,
    #[serde(skip)]
    room: Room,
}

#[derive(Serialize)]
struct Remedy {
    name: Choice,
    smallest_device_bytes: u64,
    /// Negative if it needs more.
    saved_bytes: i64,
    modelled: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Choice {
    NoChange,
    ExpandableSegments,
    Vmmpool,
    Nothing,
}

impl Remedies {
    /// `pool_bytes` is the smallest device under the pool. `None` unless PyTorch's allocator ran the
    /// job and some device fits it.
    pub fn of(
        trace: &Trace,
        pool_bytes: Option<u64>,
        room: Room,
        lag: u64,
    ) -> Result<Option<Self>> {
        let Some(allocator) = trace.recorded.allocator else { return Ok(None) };
        let device = (!room.is_assumed()).then_some(room.bytes);
        let Some(modelled) = model::smallest_device(trace, allocator, device, lag)? else {
            return Ok(None);
        };
        // What really happened bounds the model, which lacks the holes from before a history.
        let unchanged_bytes = match trace.fatal_request() {
            Some(_) => {
                modelled.max(trace.recorded.available_bytes.unwrap_or(0).saturating_add(2 * MIB))
            }
            None => modelled.min(trace.peak_reserved().unwrap_or(u64::MAX)),
        };
        let expandable = match allocator {
            TorchAllocator::Default => {
                model::smallest_device(trace, TorchAllocator::Expandable, device, lag)?
            }
            TorchAllocator::Expandable => None,
        };
        let remedy = |(name, bytes): (Choice, Option<u64>)| {
            Some(Remedy {
                name,
                smallest_device_bytes: bytes?,
                saved_bytes: (unchanged_bytes.min(i64::MAX as u64) as i64) - bytes? as i64,
                modelled: name != Choice::Vmmpool,
            })
        };
        let options = [(Choice::ExpandableSegments, expandable), (Choice::Vmmpool, pool_bytes)];
        let mut options: Vec<_> = options.into_iter().filter_map(remedy).collect();
        options.sort_by_key(|remedy| remedy.smallest_device_bytes);

        // With no device to aim at, whatever is within a prediction's error of the best is enough.
        let best = options.first().map_or(unchanged_bytes, |it| it.smallest_device_bytes);
        let enough = if room.is_assumed() { best.saturating_add(best / 50) } else { room.bytes };
        let least_effort_first = [
            (Choice::NoChange, Some(unchanged_bytes)),
            (Choice::ExpandableSegments, expandable),
            (Choice::Vmmpool, pool_bytes),
        ];
        let fitting = least_effort_first
            .into_iter()
            .filter_map(|(choice, bytes)| Some((choice, bytes.filter(|&bytes| bytes <= enough)?)));
        let advice = fitting.min_by_key(|&(_, bytes)| room.is_thin(bytes));
        let advice = advice.map_or(Choice::Nothing, |(choice, _)| choice);
        Ok(Some(Self {
            unchanged_bytes,
            options,
            advice,
            allocator,
            live_bytes: trace.peak().0,
            room,
        }))
    }

    /// The advice, each remedy's saving, and what they are measured from.
    pub fn sentences(&self) -> Vec<String> {
        let allocator = match self.allocator {
            TorchAllocator::Default => "PyTorch's default allocator",
            TorchAllocator::Expandable => "expandable segments",
        };
        let unchanged = format!(
            "As it is, on {allocator} (a model), the job needs {}{}.",
            show(self.unchanged_bytes),
            self.fit(self.unchanged_bytes)
        );
        let savings = self.options.iter().map(|remedy| self.saving(remedy));
        [self.advice()].into_iter().chain(savings).chain([unchanged]).collect()
    }

    fn advice(&self) -> String {
        match self.advice {
            Choice::NoChange if self.room.is_assumed() => {
                "No other allocator would save more than 2%.".into()
            }
            Choice::NoChange => "What was recorded fits with no change of allocator.".into(),
            Choice::ExpandableSegments => format!("A free setting would do: {SETTING}."),
            Choice::Vmmpool => {
                "Run the job on the pool: install the Python package and set VMMPOOL=1.".into()
            }
            Choice::Nothing if self.live_bytes > self.room.bytes => format!(
                "No allocator helps: the live tensors alone take {}, which is {} too much.",
                show(self.live_bytes),
                show(self.live_bytes - self.room.bytes)
            ),
            Choice::Nothing => "None of these allocators saves enough.".into(),
        }
    }

    fn saving(&self, remedy: &Remedy) -> String {
        let name = if remedy.modelled { "Expandable segments (a model)" } else { "vmmpool" };
        let saving = match remedy.saved_bytes {
            0 => "saves nothing".into(),
            saved @ 1.. => format!("saves {}", show(saved.unsigned_abs())),
            lost => format!("takes {} more", show(lost.unsigned_abs())),
        };
        let needed = remedy.smallest_device_bytes;
        format!("{name}: {saving}, and needs {}{}.", show(needed), self.fit(needed))
    }

    fn fit(&self, needed: u64) -> &'static str {
        match self.room.margin(needed) {
            _ if self.room.is_assumed() => "",
            Some(_) if self.room.is_thin(needed) => ", which barely fits",
            Some(_) => ", which fits",
            None => ", which does not fit",
        }
    }
}
