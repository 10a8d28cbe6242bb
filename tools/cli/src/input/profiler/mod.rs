//! Reads the memory events in the trace that PyTorch's profiler exports.

mod events;
mod spans;

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::builder::{Builder, MAX_DEVICES};
use crate::size::show;
use crate::trace::{Block, BlockId, Event, Rule, Trace};
pub use events::Events;
use events::{Change, Memory};

#[derive(Deserialize)]
pub struct Device {
    id: Option<u32>,
    #[serde(rename = "totalGlobalMem")]
    total_bytes: Option<u64>,
}

pub fn traces(events: Events, devices: &[Device]) -> Result<Vec<Trace>> {
    let Events { mut memory, spans, mut steps, mut stacks } = events;
    ensure!(
        !memory.is_empty(),
        "this profiler's trace has no memory event on a GPU. Record it with \
         torch.profiler.profile(profile_memory=True)"
    );
    // The file lists one thread after another.
    memory.sort_by(|a, b| a.time.total_cmp(&b.time));
    steps.sort_by(f64::total_cmp);
    spans::attach(&mut memory, spans, &mut stacks);

    let mut by_device = BTreeMap::<u32, Vec<&Memory>>::new();
    memory.iter().for_each(|event| by_device.entry(event.device).or_default().push(event));
    let mut traces = Vec::new();
    for (device, events) in by_device {
        ensure!(u64::from(device) < MAX_DEVICES, "a device's number must be below {MAX_DEVICES}");
        let mut builder = Builder::new(device);
        let listed = devices.iter().find(|listed| listed.id == Some(device));
        builder.trace.recorded.total_bytes = listed.and_then(|listed| listed.total_bytes);
        let converter = Converter { builder, live: HashMap::new(), unseen: Vec::new(), bytes: 0 };
        traces.extend(converter.run(&events, &steps).with_context(|| format!("device {device}"))?);
    }
    Ok(traces)
}

struct Converter {
    builder: Builder,
    /// By address.
    live: HashMap<u64, BlockId>,
    /// Stand for the bytes that PyTorch's running total has, and no event explains.
    unseen: Vec<BlockId>,
    /// The sum of both.
    bytes: u64,
}

impl Converter {
    fn run(mut self, events: &[&Memory], steps: &[f64]) -> Result<Option<Trace>> {
        self.begin(events)?;
        let earlier_bytes = self.bytes;
        let mut steps = steps.iter().peekable();
        for event in events {
            while steps.next_if(|&&start| start <= event.time).is_some() {
                self.builder.push(Event::Step)?;
            }
            self.event(event)?;
        }
        self.builder.caveat(format!(
            "A profiler's trace has no streams or graphs, its sizes are rounded up by PyTorch, and \
             it hides any peak outside the profile. {} was live when it began.",
            show(earlier_bytes)
        ));
        Ok(self.builder.finish())
    }

    /// Allocates what was live before the first event. A free tells a block's size, and the blocks
    /// that are never freed are known only by their sum.
    fn begin(&mut self, events: &[&Memory]) -> Result<()> {
        let total = events[0].allocated_before();
        let mut seen = HashSet::new();
        for event in events {
            let fits = self.bytes.saturating_add(event.bytes) <= total.unwrap_or(u64::MAX);
            match event.change {
                Change::Allocate(address) => _ = seen.insert(address),
                Change::Free(address) if seen.insert(address) && fits => {
                    let block = self.allocate(request(event.bytes))?;
                    self.live.insert(address, block);
                }
                _ => {}
            }
        }
        self.agree_with(total)
    }

    fn event(&mut self, event: &Memory) -> Result<()> {
        let trace = &mut self.builder.trace;
        if let Some(bytes) = event.total_reserved
            && trace.recorded.reserved.last().is_none_or(|&(_, last)| last != bytes)
        {
            let at = if trace.recorded.reserved.is_empty() { 0 } else { trace.events.len() };
            trace.recorded.reserved.push((at, bytes.min(1 << 60)));
        }
        if let Change::Allocate(address) | Change::Free(address) = event.change
            && let Some(block) = self.live.remove(&address)
        {
            self.free(block)?;
        }
        let block = Block { frames: event.frames.0.clone(), ..request(event.bytes) };
        match event.change {
            Change::Free(_) => self.agree_with(event.total_allocated),
            Change::Allocate(address) => {
                self.agree_with(event.allocated_before())?;
                let block = self.allocate(block)?;
                self.live.insert(address, block);
                Ok(())
            }
            Change::Refuse => {
                self.agree_with(event.total_allocated)?;
                self.builder.refuse(block)
            }
        }
    }

    /// The profiler misses the calls of threads that it does not follow, but its totals have them.
    fn agree_with(&mut self, total: Option<u64>) -> Result<()> {
        let Some(total) = total else { return Ok(()) };
        while self.bytes > total
            && let Some(block) = self.unseen.pop()
        {
            self.free(block)?;
        }
        if self.bytes < total {
            let frames = Some(["(allocated before the profile, or unseen by it)".into()].into());
            let block = self.allocate(Block { frames, ..request(total - self.bytes) })?;
            self.unseen.push(block);
        }
        Ok(())
    }

    fn allocate(&mut self, block: Block) -> Result<BlockId> {
        self.bytes = self.bytes.saturating_add(block.bytes);
        self.builder.allocate(block)
    }

    fn free(&mut self, block: BlockId) -> Result<()> {
        self.bytes -= self.builder.trace.block(block).bytes;
        self.builder.push(Event::Free(block, Some(0)))
    }
}

fn request(bytes: u64) -> Block {
    Block { bytes, stream: Some(0), rule: Rule::Tensor, ..Block::default() }
}
