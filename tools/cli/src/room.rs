//! How much of a card is left for the pool, and whether a margin on it is thin.

use vmmpool_cli::size::{MIB, show};

/// The CUDA context, kernels, and the libraries that allocate for themselves.
const CONTEXT_BYTES: u64 = 768 * MIB;
/// The driver keeps about this share of a card's nominal size.
const DRIVER_PERCENT: u64 = 2;
/// How far a prediction may be off.
const THIN_PERCENT: u64 = 2;
/// The same where the overhead is an estimate too.
const THIN_PERCENT_IF_ESTIMATED: u64 = 5;

#[derive(Clone, Copy)]
pub struct Room {
    /// What the pool may have.
    pub bytes: u64,
    pub source: Source,
}

#[derive(Clone, Copy)]
pub enum Source {
    /// The user named a card, and perhaps its overhead.
    Card { bytes: u64, overhead: Option<u64> },
    /// The file tells what the job had.
    File,
    /// Nobody named a device, so a margin on it means nothing.
    Assumed,
}

impl Room {
    pub fn on_card(bytes: u64, overhead: Option<u64>) -> Self {
        let estimate = CONTEXT_BYTES + bytes * DRIVER_PERCENT / 100 / MIB * MIB;
        let source = Source::Card { bytes, overhead };
        Self { bytes: bytes.saturating_sub(overhead.unwrap_or(estimate)), source }
    }

    pub fn card_bytes(self) -> Option<u64> {
        match self.source {
            Source::Card { bytes, .. } => Some(bytes),
            _ => None,
        }
    }

    pub fn overhead_bytes(self) -> u64 {
        self.card_bytes().map_or(0, |card| card - self.bytes)
    }

    pub fn is_assumed(self) -> bool {
        matches!(self.source, Source::Assumed)
    }

    /// Says what was allowed for, if anything was.
    pub fn allowance(self) -> Option<String> {
        let Source::Card { bytes, overhead } = self.source else { return None };
        let what = match overhead {
            Some(0) => return None,
            Some(_) => "as --overhead says",
            None => {
                "an estimate for the driver, the CUDA context and other libraries (--overhead sets it)"
            }
        };
        Some(format!(
            "A card of {} leaves the pool {} after {}, {what}.",
            show(bytes),
            show(self.bytes),
            show(self.overhead_bytes())
        ))
    }

    /// What a job that needs `needed` has to spare, if it fits and the device is known.
    pub fn margin(self, needed: u64) -> Option<u64> {
        self.bytes.checked_sub(needed).filter(|_| !self.is_assumed())
    }

    pub fn is_thin(self, needed: u64) -> bool {
        self.margin(needed).is_some_and(|margin| margin < self.least_safe_margin())
    }

    fn least_safe_margin(self) -> u64 {
        match self.source {
            Source::Card { bytes, overhead: None } => bytes / 100 * THIN_PERCENT_IF_ESTIMATED,
            _ => self.bytes / 100 * THIN_PERCENT,
        }
    }

    pub fn thin_warning(self, needed: u64) -> Option<String> {
        let margin = self.margin(needed).filter(|_| self.is_thin(needed))?;
        Some(format!(
            "The margin is thin: at most {} to spare, and a real run may differ by {}.",
            show(margin),
            show(self.least_safe_margin())
        ))
    }
}
