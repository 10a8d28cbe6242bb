//! What a caller's stream is at this moment, and how to fence its work.
//!
//! It owns nothing beyond one call, and asks the driver about the stream. Invariant: a capturing stream
//! is asked only what CUDA allows in a capture.

use super::registered::{RegisteredStream, StreamArg};
use super::table::{self, Key, StreamHandle, TimelineRef};
use super::timeline::{FreedBytes, Timeline};
use super::{captures, device_fence, graph_ends};
use crate::driver::{Capture, Context, ContextGuard, CurrentContext, Graph, Stream};
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId};

pub enum StreamState {
    /// A stream that runs its work.
    Running(TimelineRef),
    /// A stream that captures. Its fences do not complete before the graph is gone.
    Capturing { timeline: TimelineRef, capture: u64 },
    /// A stream in an invalidated capture.
    Invalidated,
}

/// A stream, resolved for the length of one call.
pub struct ResolvedStream {
    pub stream: Stream,
    pub context: &'static Context,
    pub state: StreamState,
    /// Whether the timeline is that of the stream's stream-bound blocks.
    pub bound: bool,
    registered: Option<RegisteredStream>,
    /// A default stream means nothing without its context, which therefore stays current.
    entered: Option<ContextGuard>,
    /// Whether it is a block's recorded stream, which this call did not name.
    recorded: bool,
}

impl ResolvedStream {
    /// A default stream is that of `context` if one is given, else that of the current one.
    pub fn new(arg: StreamArg, context: Option<&'static Context>) -> Result<Self> {
        Self::if_registered(arg, context)?.map_or_else(|| Self::ask_driver(arg, context), Ok)
    }

    /// A block's recorded stream, of `context`. Another thread may begin to capture it at any
    /// moment, and asking for its id would then break that capture: so it comes with its timeline,
    /// where that is known.
    pub fn recorded(
        stream: Stream,
        context: &'static Context,
        known: Option<&TimelineRef>,
    ) -> Result<Self> {
        let (arg, recorded) = (StreamArg::new(stream)?, true);
        if stream.is_default() {
            return Ok(Self { recorded, ..Self::new(arg, Some(context))? });
        }
        if let Some(resolved) = Self::if_registered(arg, None)? {
            return Ok(Self { recorded, ..resolved });
        }
        let state = match (stream.capture()?, known) {
            (Capture::None, Some(timeline)) => StreamState::Running(timeline.clone()),
            (Capture::None, None) => StreamState::Running(ordinary(arg, Some(context))?),
            // The block is not reused on this branch, so any timeline of its graph will do.
            (Capture::Active, _) => branch(arg, context, |_, _| Ok(true))?,
            (Capture::Blocked, _) => StreamState::Invalidated,
        };
        Ok(Self { stream, context, state, bound: false, registered: None, entered: None, recorded })
    }

    fn if_registered(arg: StreamArg, context: Option<&'static Context>) -> Result<Option<Self>> {
        let StreamArg { stream, current, bound } = arg;
        // The cache is asked first, since finding a default stream's context takes a driver call.
        let elsewhere = stream.is_default() && context.is_some_and(|c| !current.selects(c));
        if !elsewhere && RegisteredStream::find(arg).is_none() {
            return Ok(None);
        }
        let context = Self::default_context(arg, context)?;
        let Some((found, timeline)) = RegisteredStream::find_and_keep(arg, context) else {
            return Ok(None);
        };
        let entered = context.map(|context| context.enter_from(current)).transpose()?;
        let (context, state) = (timeline.context, StreamState::Running(timeline));
        let (registered, recorded) = (Some(found), false);
        Ok(Some(Self { stream, context, state, bound, registered, entered, recorded }))
    }

    fn default_context(
        arg: StreamArg,
        given: Option<&'static Context>,
    ) -> Result<Option<&'static Context>> {
        let find = || given.map_or_else(|| arg.current.or_first(), Ok);
        arg.stream.is_default().then(find).transpose()
    }

    pub(super) fn ask_driver(arg: StreamArg, context: Option<&'static Context>) -> Result<Self> {
        let StreamArg { stream, current, bound } = arg;
        let known = Self::default_context(arg, context)?;
        let entered = known.map(|context| context.enter_from(current)).transpose()?;
        let (context, state) = match known {
            // It cannot be captured, and lives as long as its context: nothing to ask.
            Some(context) if stream == Stream::LEGACY => {
                let key = Key::Legacy { context: context.id, bound };
                (context, StreamState::Running(table::find_or_add(key, None, context)))
            }
            _ => match stream.capture()? {
                Capture::None => {
                    let timeline = ordinary(arg, known)?;
                    (timeline.context, StreamState::Running(timeline))
                }
                // A capturing stream cannot be asked for its context.
                capture => {
                    let context = known.map_or_else(|| CurrentContext::get()?.or_first(), Ok)?;
                    match capture {
                        Capture::Active => {
                            (context, branch(arg, context, Timeline::continue_branch)?)
                        }
                        _ => (context, StreamState::Invalidated),
                    }
                }
            },
        };
        Ok(Self { stream, context, state, bound, registered: None, entered, recorded: false })
    }

    /// The stream as a graph heap serves it: its blocks are bound to `keeper`, and it takes no wait.
    pub fn kept_by(&self, keeper: &TimelineRef) -> Self {
        let capture = self.graph().map_or(0, |(capture, _)| capture);
        let state = StreamState::Capturing { timeline: keeper.clone(), capture };
        Self { state, bound: true, registered: None, entered: None, ..*self }
    }

    /// The timeline whose free blocks this stream may take without a wait.
    pub fn owner(&self) -> TimelineId {
        match &self.state {
            StreamState::Running(timeline) | StreamState::Capturing { timeline, .. } => timeline.id,
            StreamState::Invalidated => NOBODY,
        }
    }

    pub fn is_registered(&self) -> bool {
        self.registered.is_some()
    }

    /// In a capture: the timeline of the stream-bound blocks last allocated at its stream's handle.
    pub fn before_capture(&self) -> Option<TimelineRef> {
        let timeline = table::last_at(StreamHandle::of(self.stream, true, self.context));
        timeline.filter(|timeline| self.graph().is_some() && timeline.context.is(self.context))
    }

    /// The timeline that a stream-bound block returns to.
    pub fn bound_timeline(&self) -> TimelineRef {
        match &self.state {
            StreamState::Running(timeline) | StreamState::Capturing { timeline, .. } => {
                timeline.clone()
            }
            StreamState::Invalidated => device_fence::device_timeline(self.context),
        }
    }

    /// The capture's id, and a fence that does not complete before its graph is gone.
    pub fn graph(&self) -> Option<(u64, Fence)> {
        match &self.state {
            StreamState::Capturing { timeline, capture } => Some((*capture, timeline.stamp())),
            _ => None,
        }
    }

    /// Keeps device fences from the stream's capture, if it is in one. The caller must know that
    /// the stream belongs to `self.context`.
    pub fn watch_capture(&self) -> Result<()> {
        self.graph().map_or(Ok(()), |graph| captures::watch(self.stream, self.context, graph))
    }

    /// The same where any device may be current. A capturing stream cannot be asked for its own,
    /// so that must be the only one at work, or the one that its handle was last seen on.
    pub fn watch_capture_on_any_device(&self) -> Result<()> {
        let Some(graph) = self.graph() else { return Ok(()) };
        let Self { stream, context, .. } = *self;
        let last_seen =
            [false, true].map(|bound| table::last_at(StreamHandle::of(stream, bound, context)));
        let mut last_seen = last_seen.iter().flatten().peekable();
        let was_seen_here =
            last_seen.peek().is_some() && last_seen.all(|at| at.context.is(context));
        if stream.is_default() || was_seen_here || context.is_the_only_one()? {
            return captures::watch(stream, context, graph);
        }
        captures::note_unwatched(stream, graph);
        Ok(())
    }

    /// Whether the stream can take an event or a wait now.
    pub fn runs(&self) -> Result<bool> {
        let unasked = self.stream == Stream::LEGACY || (self.bound && self.is_registered());
        Ok(matches!(self.state, StreamState::Running(_))
            && (!unasked || self.stream.capture()? == Capture::None))
    }

    /// A fence for the stream's work so far, or `None` if it cannot take one now.
    pub fn fence(&self, freed: Option<FreedBytes>) -> Result<Option<Fence>> {
        let StreamState::Running(timeline) = &self.state else { return Ok(None) };
        if self.bound {
            return Ok(Some(timeline.defer()));
        }
        if let Some(fence) = self.registered.and_then(|registered| registered.stamp()) {
            if freed.is_some_and(|freed| timeline.count_freed(freed)) {
                timeline.fence_stamps();
            }
            return Ok(Some(fence));
        }
        if !self.runs()? {
            return Ok(None);
        }
        let record = |entered: &ContextGuard| match self.recorded {
            true => timeline.record_unless_captured(self.stream, entered),
            false => timeline.record(self.stream, entered).map(Some),
        };
        self.entered.as_ref().map_or_else(|| record(&self.context.enter()?), record)
    }

    /// The timeline of a stream that runs its work.
    pub fn timeline(&self) -> Option<TimelineRef> {
        match &self.state {
            StreamState::Running(timeline) => Some(timeline.clone()),
            _ => None,
        }
    }
}

fn ordinary(arg: StreamArg, known: Option<&'static Context>) -> Result<TimelineRef> {
    let StreamArg { stream, bound, .. } = arg;
    let key = Key::Stream { id: stream.id()?, bound };
    captures::note_not_capturing(stream);
    if let Some(timeline) = table::find(key) {
        return Ok(timeline);
    }
    let context = known.map_or_else(|| stream.context(), Ok)?;
    Ok(table::find_or_add(key, Some(StreamHandle::of(stream, bound, context)), context))
}

/// The stream's branch, which is a new one unless it `continues` the last at this handle.
fn branch(
    arg: StreamArg,
    context: &'static Context,
    continues: fn(&Timeline, &Graph) -> Result<bool>,
) -> Result<StreamState> {
    let StreamArg { stream, bound, .. } = arg;
    let Some(graph) = Graph::of(stream)? else { return Ok(StreamState::Invalidated) };
    let capture = graph.capture;
    let key = Key::Branch(capture, StreamHandle::of(stream, bound, context));
    let _entered = context.enter()?;
    if let Some(timeline) = table::find(key) {
        if continues(&timeline, &graph)? {
            return Ok(StreamState::Capturing { timeline, capture });
        }
        table::retire(&timeline);
    }
    let timeline = table::take_unused(context);
    timeline.assign(bound.then_some(context), true);
    timeline.continue_branch(&graph)?;
    timeline.defer();
    // After a failure the end may still be reported, so that timeline is never given a name.
    graph_ends::report_end(&graph, timeline.uncounted())?;
    Ok(StreamState::Capturing { timeline: table::name(timeline, key, None), capture })
}
