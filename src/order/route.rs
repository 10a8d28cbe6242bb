//! What a caller's stream is at this moment, and how to fence its work.

use std::sync::atomic::Ordering;

use super::registered::{self, Lease, Named};
use super::table::{self, Key, Pinned, Place};
use super::timeline::{Freed, Timeline};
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
    /// Set for a block's recorded stream, which this call did not name, with its timeline if known.
    recorded: Option<Option<Pinned>>,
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
        let (named, recorded) = (Named::new(stream)?, Some(known.cloned()));
        if stream.is_default() {
            return Ok(Self { recorded, ..Self::new(named, Some(context))? });
        }
        if let Some(route) = Self::if_registered(named, None)? {
            return Ok(Self { recorded, ..route });
        }
        let target = match (stream.capture()?, known) {
            (Capture::None, Some(timeline)) => Target::Stream(timeline.clone()),
            (Capture::None, None) => Target::Stream(ordinary(stream, Some(context))?),
            // The block is not reused on this branch, so any timeline of its graph will do.
            (Capture::Active, _) => branch(stream, context, |_, _| Ok(true))?,
            (Capture::Barred, _) => Target::Invalidated,
        };
        Ok(Self { stream, context, target, lease: None, entered: None, recorded })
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
                    recorded: None,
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
                    (
                        context,
                        if active {
                            branch(stream, context, Timeline::continue_branch)?
                        } else {
                            Target::Invalidated
                        },
                    )
                }
            },
        };
        let route = Self { stream, context, target, lease: None, entered, recorded: None };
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
            Some(_) => timeline.record_warily(self.stream, entered),
            None => timeline.record(self.stream, entered).map(Some),
        };
        self.entered.as_ref().map_or_else(|| record(&self.context.enter()?), record)
    }

    /// A fence for the stream's work from before the capture that keeps it from taking one. Only
    /// that very stream pays it, at its next call; failing that, a synchronize of the context does.
    pub fn defer(&self) -> Result<Fence> {
        match (&self.target, &self.recorded) {
            (Target::Stream(timeline), _) | (_, Some(Some(timeline))) => Ok(timeline.defer()),
            _ => Ok(stranger(Place::of(self.stream, self.context), self.context)?.defer()),
        }
    }

    /// The same for the stream last met at a handle, which is not touched and may be destroyed.
    pub fn defer_on(stream: Stream, context: &'static Context) -> Option<Fence> {
        let timeline = match stream {
            Stream::LEGACY => Some(legacy(context)),
            _ => table::last_at(Place::of(stream, context)),
        };
        timeline.filter(|timeline| timeline.context.is(context)).map(|timeline| timeline.defer())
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
    let timeline = match table::find(Key::Stream(id)) {
        Some(timeline) => timeline,
        None => {
            let context = known.map_or_else(|| stream.context(), Ok)?;
            new_timeline(Key::Stream(id), Some(Place::of(stream, context)), context)
        }
    };
    if table::any_strangers() {
        // If this fails the debt stays, for the next call.
        let _ = settle(stream, id, timeline.context);
    }
    Ok(timeline)
}

/// The timeline for what a capturing stream owes, as it cannot be asked who it is.
fn stranger(place: Place, context: &'static Context) -> Result<Pinned> {
    let key = Key::Stranger(place, context.id);
    if let Some(timeline) = table::find(key) {
        return Ok(timeline);
    }
    let newer_id = Stream::newest_id(&context.enter()?, &Relaxed::enter()?)?;
    let timeline = table::vacant(context);
    timeline.assign(Some(context));
    timeline.newer_id.store(newer_id, Ordering::SeqCst);
    Ok(table::name(timeline, key, None))
}

/// Pays what was owed at a running stream's handle, unless the handle has changed hands since.
fn settle(stream: Stream, id: u64, context: &'static Context) -> Result<()> {
    if let Some(debt) = table::find(Key::Stranger(Place::of(stream, context), context.id)) {
        if id < debt.newer_id.load(Ordering::SeqCst) {
            debt.record(stream, &context.enter()?)?;
        }
        table::dismiss(&debt);
    }
    Ok(())
}

/// The stream's branch, which is a new one unless it `continues` the last at this handle.
fn branch(
    stream: Stream,
    context: &'static Context,
    continues: fn(&Timeline, &Graph) -> Result<bool>,
) -> Result<Target> {
    let Some(graph) = Graph::of(stream)? else { return Ok(Target::Invalidated) };
    let (capture, key) = (graph.capture, Key::Branch(graph.capture, Place::of(stream, context)));
    let _entered = context.enter()?;
    if let Some(timeline) = table::find(key) {
        if continues(&timeline, &graph)? {
            return Ok(Target::Branch { timeline, capture });
        }
        table::dismiss(&timeline);
    }
    let timeline = table::vacant(context);
    timeline.assign(None);
    timeline.continue_branch(&graph)?;
    timeline.defer();
    // After a failure the counter may still rise, so that timeline is never given a name.
    graph.count_when_gone(&timeline.unpinned().completed)?;
    Ok(Target::Branch { timeline: table::name(timeline, key, None), capture })
}
