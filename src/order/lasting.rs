//! A stream that lives as long as its context, so that the driver is asked only once who it is.
//!
//! It keeps the stream's timeline for good. Another thread may begin to capture the stream at any moment.

use super::registered::StreamArg;
use super::resolved::ResolvedStream;
use super::table::TimelineRef;
use crate::driver::{Capture, Context, Stream};
use crate::error::Result;
use crate::fence::Fence;

pub struct LastingStream {
    pub stream: Stream,
    timeline: TimelineRef,
}

impl LastingStream {
    /// A default stream is that of `context`. `None` if the stream captures.
    pub fn new(stream: Stream, context: &'static Context) -> Result<Option<Self>> {
        let timeline = ResolvedStream::new(StreamArg::new(stream)?, Some(context))?.timeline();
        Ok(timeline.map(|timeline| Self { stream, timeline }))
    }

    #[inline]
    pub fn context(&self) -> &'static Context {
        self.timeline.context
    }

    /// Records an event for the stream's work so far. `None` if a capture or a reset is in the way.
    #[inline(always)]
    pub fn fence(&self) -> Result<Option<Fence>> {
        let (stream, context) = (self.stream, self.context());
        if stream != Stream::LEGACY {
            return self.timeline.record_unless_captured(stream, &context.enter()?);
        }
        if !context.is_alive()? {
            return Ok(None);
        }
        let entered = context.enter()?;
        let runs = stream.capture()? == Capture::None;
        runs.then(|| self.timeline.record(stream, &entered)).transpose()
    }
}
