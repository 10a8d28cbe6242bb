//! What a caller's stream is at this moment, and how to fence its work.

use super::registered::{self, Lease, Named};
use super::table::{self, Key, Pinned, Place};
use super::timeline::Freed;
use crate::driver::{Capture, Context, Current, Entered, Graph, Relaxed, Stream};
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId};

pub enum Target {
    /// A stream that runs its work.
    Stream(Pinned),
    /// A stream that captures. Its one fence completes when the graph is gone.
    Branch { timeline: Pinned, capture: u64 },
    /// A stream in an invalidated capture.
    Invalidated,
}

/// A stream, resolved for the length of one call.
pub struct Route {
    pub stream: Stream,
    pub context: &'static Context,
    pub target: Target,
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

    /// A block's recorded stream. Another thread may begin to capture it at any moment, and asking
    /// for its id would then break that capture: so it comes with its timeline, where that is known.
    pub fn recorded(
        stream: Stream,
        context: Option<&'static Context>,
        timeline: Option<&Pinned>,
    ) -> Result<Self> {
        let named = Named::new(stream)?;
        let known = timeline.filter(|_| !stream.is_default());
        let route = match (Self::if_registered(named, context)?, known) {
            (Some(route), _) => route,
            (None, Some(timeline)) if stream.capture()? == Capture::None => {
                let (context, target) = (timeline.context, Target::Stream(timeline.clone()));
                Self { stream, context, target, lease: None, entered: None, recorded: true }
            }
            _ => Self::ask_driver(named, context)?,
        };
        Ok(Self { recorded: true, ..route })
    }

    fn if_registered(named: Named, context: Option<&'static Context>) -> Result<Option<Self>> {
        let Named { stream, current } = named;
        // The thread's cache spares an ordinary stream the table's lock.
        let elsewhere = stream.is_default() && context.is_some_and(|c| !current.selects(c));
        if elsewhere || Lease::find(named).is_some() {
            let context = Self::default_context(named, context)?;
            if let Some((timeline, lease)) = registered::find(stream, context) {
                let entered = context.map(|context| context.enter_from(current)).transpose()?;
                let (context, target) = (timeline.context, Target::Stream(timeline));
                return Ok(Some(Self {
                    stream,
                    context,
                    target,
                    lease: Some(lease),
                    entered,
                    recorded: false,
                }));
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
        let Named { stream, current } = named;
        let known = Self::default_context(named, context)?;
        let entered = known.map(|context| context.enter_from(current)).transpose()?;
        let (context, target) = match known {
            // It cannot be captured, and lives as long as its context: nothing to ask.
            Some(context) if stream == Stream::LEGACY => (context, Target::Stream(legacy(context))),
            _ => match stream.capture()? {
                Capture::None => {
                    let timeline = ordinary(stream, known)?;
                    (timeline.context, Target::Stream(timeline))
                }
                // A capturing stream cannot be asked for its context.
                capture => {
                    let context = known.map_or_else(|| Current::get()?.or_first(), Ok)?;
                    let active = capture == Capture::Active;
                    (context, if active { branch(stream, context)? } else { Target::Invalidated })
                }
            },
        };
        let route = Self { stream, context, target, lease: None, entered, recorded: false };
        if let Target::Stream(timeline) = &route.target
            && timeline.owes()
        {
            // If this fails the debt stays, for the next call.
            let _ = route.fence(None);
        }
        Ok(route)
    }

    /// The timeline whose free blocks this stream may take without a wait.
    pub fn owner(&self) -> TimelineId {
        match &self.target {
            Target::Stream(timeline) | Target::Branch { timeline, .. } => timeline.id,
            Target::Invalidated => NOBODY,
        }
    }

    /// The capture's id, and the fence that completes when its graph is gone.
    pub fn graph(&self) -> Option<(u64, Fence)> {
        match &self.target {
            Target::Branch { timeline, capture } => Some((*capture, timeline.stamp())),
            _ => None,
        }
    }

    /// Whether the stream can take an event or a wait now.
    pub fn runs(&self) -> Result<bool> {
        Ok(matches!(self.target, Target::Stream(_))
            && (self.stream != Stream::LEGACY || self.stream.capture()? == Capture::None))
    }

    /// A fence for the stream's work so far, or `None` if it cannot take one now.
    pub fn fence(&self, freed: Option<Freed>) -> Result<Option<Fence>> {
        let Target::Stream(timeline) = &self.target else { return Ok(None) };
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

    /// A fence for the stream's work from before the capture that keeps it from taking one.
    pub fn defer(&self) -> Result<Fence> {
        Self::defer_on(self.stream, self.context)
    }

    /// A fence on a stream that may not be touched, and may even be destroyed.
    ///
    /// It goes to the timeline last met at that handle. Only that very stream ever records on it,
    /// so if the handle has changed hands the fence waits, safely, for the context to be
    /// synchronized.
    pub fn defer_on(stream: Stream, context: &'static Context) -> Result<Fence> {
        let timeline = match stream {
            Stream::LEGACY => legacy(context),
            _ => last_at(Place::of(stream, context), context)?,
        };
        Ok(timeline.defer())
    }

    /// The timeline of a stream that runs its work.
    pub fn timeline(&self) -> Option<Pinned> {
        match &self.target {
            Target::Stream(timeline) => Some(timeline.clone()),
            _ => None,
        }
    }
}

fn new_timeline(key: Key, place: Option<Place>, context: &'static Context) -> Pinned {
    let timeline = table::vacant(context);
    timeline.assign(Some(context));
    table::name(timeline, key, place)
}

fn legacy(context: &'static Context) -> Pinned {
    let key = Key::Legacy(context.id);
    table::find(key).unwrap_or_else(|| new_timeline(key, None, context))
}

fn ordinary(stream: Stream, known: Option<&'static Context>) -> Result<Pinned> {
    let id = stream.id()?;
    if let Some(timeline) = table::find(Key::Stream(id)) {
        return Ok(timeline);
    }
    let context = known.map_or_else(|| stream.context(), Ok)?;
    let place = Place::of(stream, context);
    Ok(table::identify(place, id, context)
        .unwrap_or_else(|| new_timeline(Key::Stream(id), Some(place), context)))
}

fn last_at(place: Place, context: &'static Context) -> Result<Pinned> {
    if let Some(timeline) = table::last_at(place).filter(|timeline| timeline.context.is(context)) {
        return Ok(timeline);
    }
    let newer = Stream::newest_id(&context.enter()?, &Relaxed::enter()?)?;
    Ok(new_timeline(Key::Stranger(place, newer), Some(place), context))
}

fn branch(stream: Stream, context: &'static Context) -> Result<Target> {
    let Some(graph) = Graph::of(stream)? else { return Ok(Target::Invalidated) };
    let (capture, key) = (graph.capture, Key::Branch(graph.capture, Place::of(stream, context)));
    let _entered = context.enter()?;
    if let Some(timeline) = table::find(key) {
        if timeline.continue_branch(&graph)? {
            return Ok(Target::Branch { timeline, capture });
        }
        table::unname(&timeline);
    }
    let timeline = table::vacant(context);
    timeline.assign(None);
    timeline.continue_branch(&graph)?;
    timeline.defer();
    // After a failure the counter may still rise, so that timeline is never given a name.
    graph.count_when_gone(&timeline.unpinned().completed)?;
    Ok(Target::Branch { timeline: table::name(timeline, key, None), capture })
}
