//! Makes the job's CUDA graph captures, and keeps their graphs for as long as the job did.

use std::collections::HashMap;

use anyhow::Result;
use cudasim_api::{CaptureMode, Cuda, Graph, Stream};

use crate::trace::GraphId;

pub struct Captures<'a> {
    cuda: &'a Cuda,
    open: Option<Open>,
    /// A capture that other calls interrupted has become several graphs.
    graphs: HashMap<GraphId, Vec<Graph>>,
}

struct Open {
    graph: GraphId,
    origin: Stream,
    forked: Vec<Stream>,
}

impl<'a> Captures<'a> {
    pub fn new(cuda: &'a Cuda) -> Self {
        Self { cuda, open: None, graphs: HashMap::new() }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Begins a capture of `stream`, or forks it into the open one.
    pub fn add(&mut self, stream: Stream, graph: GraphId) -> Result<()> {
        if let Some(open) = &mut self.open {
            open.forked.push(stream);
            return wait(self.cuda, stream, open.origin);
        }
        self.cuda.begin_capture(stream, CaptureMode::Relaxed)?;
        self.open = Some(Open { graph, origin: stream, forked: Vec::new() });
        Ok(())
    }

    pub fn end(&mut self) -> Result<()> {
        let Some(Open { graph, origin, forked }) = self.open.take() else { return Ok(()) };
        forked.into_iter().try_for_each(|stream| wait(self.cuda, origin, stream))?;
        self.graphs.entry(graph).or_default().push(self.cuda.end_capture(origin)?);
        Ok(())
    }

    pub fn destroy(&mut self, graph: GraphId) -> Result<()> {
        let mut parts = self.graphs.remove(&graph).into_iter().flatten();
        parts.try_for_each(|part| self.cuda.graph_destroy(part))?;
        // The pool hears of it on a driver thread, which a replay must not race with.
        if let Some(sim) = self.cuda.sim() {
            sim.wait_callbacks();
        }
        Ok(())
    }
}

fn wait(cuda: &Cuda, stream: Stream, for_stream: Stream) -> Result<()> {
    let event = cuda.event_create()?;
    cuda.event_record(event, for_stream)?;
    cuda.stream_wait_event(stream, event)?;
    Ok(cuda.event_destroy(event)?)
}
