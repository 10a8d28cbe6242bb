//! What a caller's stream is at this moment, and how to fence its work.

use super::registered::{self, Lease, Named};
use super::table::{self, Key, Pinned, Place};
use super::timeline::{Freed, Timeline};
use super::{captures, device, graph_ends};
use crate::driver::{Capture, Context, Current, Entered, Graph, Stream};
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId};

pub enum Target {
    /// A stream that runs its work.
    Stream(Pinned),
    /// A stream that captures. Its fences do not complete before the graph is gone.
    Branch { timeline: Pinned, capture: u64 },
    /// A stream in an invalidated capture.
    Invalidated,
}

/// A stream, resolved for the length of one call.
pub struct Route {
    pub stream: Stream,
    pub context: &'static Context,
    pub target: Target,
    /// Whether the target is the timeline of the stream's stream-bound blocks.
    pub bound: bool,
    lease: Option<Lease>,
    /// A default stream means nothing without its context, which therefore stays current.
    entered: Option<Entered>,
    /// Whether it is a block's recorded stream, which this call did not name.
    recorded: bool,
}

impl Route {
    /// A default stream is that of `context` if one is given, else that of the current one.
    pub fn new(named: Named, context: Option<&'static Context>) -> Result<Self> {
        Self::if_registered(named, context)?.map_or_else(|| Self::ask_driver(named, context), Ok)
    }

    /// A block's recorded stream, of `context`. Another thread may begin to capture it at any
    /// moment, and asking for its id would then break that capture: so it comes with its timeline,
    /// where that is known.
    pub fn recorded(
        stream: Stream,
        context: &'static Context,
        known: Option<&Pinned>,
    ) -> Result<Self> {
        let (named, recorded) = (Named::new(stream)?, true);
        if stream.is_default() {
            return Ok(Self { recorded, ..Self::new(named, Some(context))? });
        }
        if let Some(route) = Self::if_registered(named, None)? {
            return Ok(Self { recorded, ..route });
        }
        let target = match (stream.capture()?, known) {
            (Capture::None, Some(timeline)) => Target::Stream(timeline.clone()),
            (Capture::None, None) => Target::Stream(ordinary(named, Some(context))?),
            // The block is not reused on this branch, so any timeline of its graph will do.
            (Capture::Active, _) => branch(named, context, |_, _| Ok(true))?,
            (Capture::Barred, _) => Target::Invalidated,
        };
        Ok(Self { stream, context, target, bound: false, lease: None, entered: None, recorded })
    }

    fn if_registered(named: Named, context: Option<&'static Context>) -> Result<Option<Self>> {
        let Named { stream, current, bound } = named;
        // The thread's cache spares an ordinary stream the table's lock.
        let elsewhere = stream.is_default() && context.is_some_and(|c| !current.selects(c));
        if elsewhere || Lease::find(named).is_some() {
            let context = Self::default_context(named, context)?;
            if let Some((timeline, lease)) = registered::find(named, context) {
                let entered = context.map(|context| context.enter_from(current)).transpose()?;
                let (context, target) = (timeline.context, Target::Stream(timeline));
                let (lease, recorded) = (Some(lease), false);
                return Ok(Some(Self { stream, context, target, bound, lease, entered, recorded }));
            }
        }
        Ok(None)
    }

    fn default_context(
        named: Named,
        given: Option<&'static Context>,
    ) -> Result<Option<&'static Context>> {
        let find = || given.map_or_else(|| named.current.or_first(), Ok);
        named.stream.is_default().then(find).transpose()
    }

    pub(super) fn ask_driver(named: Named, context: Option<&'static Context>) -> Result<Self> {
        let Named { stream, current, bound } = named;
        let known = Self::default_context(named, context)?;
        let entered = known.map(|context| context.enter_from(current)).transpose()?;
        let (context, target) = match known {
            // It cannot be captured, and lives as long as its context: nothing to ask.
            Some(context) if stream == Stream::LEGACY => {
                let key = Key::Legacy { context: context.id, bound };
                (context, Target::Stream(table::find_or_add(key, None, context)))
            }
            _ => match stream.capture()? {
                Capture::None => {
                    let timeline = ordinary(named, known)?;
                    (timeline.context, Target::Stream(timeline))
                }
                // A capturing stream cannot be asked for its context.
                capture => {
                    let context = known.map_or_else(|| Current::get()?.or_first(), Ok)?;
                    match capture {
                        Capture::Active => {
                            (context, branch(named, context, Timeline::continue_branch)?)
                        }
                        _ => (context, Target::Invalidated),
                    }
                }
            },
        };
        Ok(Self { stream, context, target, bound, lease: None, entered, recorded: false })
    }

    /// The timeline whose free blocks this stream may take without a wait.
    pub fn owner(&self) -> TimelineId {
        match &self.target {
            Target::Stream(timeline) | Target::Branch { timeline, .. } => timeline.id,
            Target::Invalidated => NOBODY,
        }
    }

    pub fn is_registered(&self) -> bool {
        self.lease.is_some()
    }

    /// In a capture: the timeline of the stream-bound blocks last allocated at its stream's handle.
    pub fn before_capture(&self) -> Option<Pinned> {
        let timeline = table::last_at(Place::of(self.stream, true, self.context));
        timeline.filter(|timeline| self.graph().is_some() && timeline.context.is(self.context))
    }

    /// The timeline that a stream-bound block returns to.
    pub fn home(&self) -> Pinned {
        match &self.target {
            Target::Stream(timeline) | Target::Branch { timeline, .. } => timeline.clone(),
            Target::Invalidated => device::device_timeline(self.context),
        }
    }

    /// The capture's id, and a fence that does not complete before its graph is gone.
    pub fn graph(&self) -> Option<(u64, Fence)> {
        match &self.target {
            Target::Branch { timeline, capture } => Some((*capture, timeline.stamp())),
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
    pub fn note_capture(&self) -> Result<()> {
        let Some(graph) = self.graph() else { return Ok(()) };
        let Self { stream, context, .. } = *self;
        let last_seen =
            [false, true].map(|bound| table::last_at(Place::of(stream, bound, context)));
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
        Ok(matches!(self.target, Target::Stream(_))
            && (!unasked || self.stream.capture()? == Capture::None))
    }

    /// A fence for the stream's work so far, or `None` if it cannot take one now.
    pub fn fence(&self, freed: Option<Freed>) -> Result<Option<Fence>> {
        let Target::Stream(timeline) = &self.target else { return Ok(None) };
        if self.bound {
            return Ok(Some(timeline.defer()));
        }
        if let Some(fence) = self.lease.and_then(|lease| lease.stamp()) {
            if freed.is_some_and(|freed| timeline.count_freed(freed)) {
                timeline.fence_stamps();
            }
            return Ok(Some(fence));
        }
        if !self.runs()? {
            return Ok(None);
        }
        let record = |entered: &Entered| match self.recorded {
            true => timeline.record_warily(self.stream, entered),
            false => timeline.record(self.stream, entered).map(Some),
        };
        self.entered.as_ref().map_or_else(|| record(&self.context.enter()?), record)
    }

    /// The timeline of a stream that runs its work.
    pub fn timeline(&self) -> Option<Pinned> {
        match &self.target {
            Target::Stream(timeline) => Some(timeline.clone()),
            _ => None,
        }
    }
}

fn ordinary(named: Named, known: Option<&'static Context>) -> Result<Pinned> {
    let Named { stream, bound, .. } = named;
    let key = Key::Stream { id: stream.id()?, bound };
    captures::note_not_capturing(stream);
    if let Some(timeline) = table::find(key) {
        return Ok(timeline);
    }
    let context = known.map_or_else(|| stream.context(), Ok)?;
    Ok(table::find_or_add(key, Some(Place::of(stream, bound, context)), context))
}

/// The stream's branch, which is a new one unless it `continues` the last at this handle.
fn branch(
    named: Named,
    context: &'static Context,
    continues: fn(&Timeline, &Graph) -> Result<bool>,
) -> Result<Target> {
    let Named { stream, bound, .. } = named;
    let Some(graph) = Graph::of(stream)? else { return Ok(Target::Invalidated) };
    let capture = graph.capture;
    let key = Key::Branch(capture, Place::of(stream, bound, context));
    let _entered = context.enter()?;
    if let Some(timeline) = table::find(key) {
        if continues(&timeline, &graph)? {
            return Ok(Target::Branch { timeline, capture });
        }
        table::dismiss(&timeline);
    }
    let timeline = table::vacant(context);
    timeline.assign(bound.then_some(context), true);
    timeline.continue_branch(&graph)?;
    timeline.defer();
    // After a failure the end may still be reported, so that timeline is never given a name.
    graph_ends::report_end(&graph, timeline.unpinned())?;
    Ok(Target::Branch { timeline: table::name(timeline, key, None), capture })
}
