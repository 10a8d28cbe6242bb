//! What a caller's stream is at this moment, and how to fence its work.

use super::registered::{self, Lease, Named};
use super::table::{self, Key, Pinned, Place};
use super::timeline::Freed;
use crate::driver::{Capture, Context, Current, Entered, Stream};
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
}

impl Route {
    /// A default stream is that of `context` if one is given, else that of the current one.
    pub fn new(named: Named, context: Option<&'static Context>) -> Result<Self> {
        let Named { stream, current } = named;
        // The thread's cache spares an ordinary stream the table's lock.
        let elsewhere = stream.is_default() && context.is_some_and(|c| !current.selects(c));
        if elsewhere || Lease::find(named).is_some() {
            let context = Self::default_context(named, context)?;
            if let Some((timeline, lease)) = registered::find(stream, context) {
                let entered = context.map(|context| context.enter_from(current)).transpose()?;
                let (context, target) = (timeline.context, Target::Stream(timeline));
                return Ok(Self { stream, context, target, lease: Some(lease), entered });
            }
        }
        Self::ask_driver(named, context)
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
        let route = Self { stream, context, target, lease: None, entered };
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
        match &self.entered {
            Some(entered) => timeline.record(self.stream, entered),
            None => timeline.record(self.stream, &self.context.enter()?),
        }
        .map(Some)
    }

    /// A fence for the stream's work from before the capture that keeps it from taking one.
    pub fn defer(&self) -> Fence {
        Self::defer_on(self.stream, self.context)
    }

    /// A fence on a stream that may not be touched, and may even be destroyed.
    ///
    /// It goes to the timeline last met at that handle. Only a stream with that timeline's id ever
    /// records on it, so if the handle has changed hands the fence waits, safely, for the context
    /// to be synchronized.
    pub fn defer_on(stream: Stream, context: &'static Context) -> Fence {
        let timeline = match stream {
            Stream::LEGACY => legacy(context),
            _ => table::last_at(Place::of(stream, context))
                .filter(|timeline| timeline.context.is(context))
                .unwrap_or_else(|| timeline_of(Key::Strangers(context.id), context, None)),
        };
        timeline.defer()
    }
}

fn timeline_of(key: Key, context: &'static Context, lasting: Option<Stream>) -> Pinned {
    table::find(key).unwrap_or_else(|| {
        let timeline = table::vacant(context);
        timeline.assign(Some(context), lasting);
        table::name(timeline, key, None)
    })
}

fn legacy(context: &'static Context) -> Pinned {
    timeline_of(Key::Legacy(context.id), context, Some(Stream::LEGACY))
}

fn ordinary(stream: Stream, known: Option<&'static Context>) -> Result<Pinned> {
    let key = Key::Stream(stream.id()?);
    if let Some(timeline) = table::find(key) {
        return Ok(timeline);
    }
    let context = known.map_or_else(|| stream.context(), Ok)?;
    let timeline = table::vacant(context);
    timeline.assign(Some(context), None);
    Ok(table::name(timeline, key, Some(Place::of(stream, context))))
}

fn branch(stream: Stream, context: &'static Context) -> Result<Target> {
    let Some(graph) = stream.graph()? else { return Ok(Target::Invalidated) };
    let (capture, key) = (graph.capture, Key::Branch(graph.capture, Place::of(stream, context)));
    if let Some(timeline) = table::find(key) {
        return Ok(Target::Branch { timeline, capture });
    }
    let _entered = context.enter()?;
    let timeline = table::vacant(context);
    timeline.assign(None, None);
    timeline.defer();
    // After a failure the counter may still rise, so that timeline is never given a name.
    graph.count_when_gone(&timeline.unpinned().completed)?;
    Ok(Target::Branch { timeline: table::name(timeline, key, None), capture })
}
