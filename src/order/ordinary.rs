//! Finding the timeline of a stream that is not registered, if it has been met and does not capture.
//!
//! It owns nothing, and asks the driver only what `resolved` would. Invariant: an event goes on a
//! timeline only while that is still the stream's.

use super::captures;
use super::registered::StreamArg;
use super::table::{Key, KnownStream};
use crate::driver::{Capture, CurrentContext, Stream};
use crate::error::Result;
use crate::fence::Fence;

pub struct OrdinaryStream {
    pub known: KnownStream,
    arg: StreamArg,
}

impl OrdinaryStream {
    /// `None` means that it takes a `ResolvedStream`.
    #[inline(always)]
    pub fn find(arg: StreamArg) -> Result<Option<Self>> {
        let StreamArg { stream, current, bound } = arg;
        let key = if stream == Stream::LEGACY {
            let Some(context) = current.if_known()? else { return Ok(None) };
            Key::Legacy { context: context.id, bound }
        } else {
            match stream.capture() {
                Ok(Capture::None) => captures::note_not_capturing(stream),
                // The per-thread stream's context may be missing or reset, which the long way mends.
                Err(error) if stream != Stream::PER_THREAD => return Err(error),
                _ => return Ok(None),
            }
            Key::Stream { id: stream.id()?, bound }
        };
        let is_its_context = |known: &KnownStream| {
            !stream.is_default() || current == CurrentContext::of(known.context)
        };
        Ok(KnownStream::find(key).filter(is_its_context).map(|known| Self { known, arg }))
    }

    /// Records an event for the stream's work so far. `None` means that it takes a `ResolvedStream`.
    #[inline(always)]
    pub fn fence(&self) -> Result<Option<Fence>> {
        let (known, StreamArg { stream, current, .. }) = (self.known, self.arg);
        if stream == Stream::LEGACY && stream.capture()? != Capture::None {
            return Ok(None);
        }
        let entered = match stream.is_default() {
            true => known.context.enter_from(current)?,
            false => known.context.enter()?,
        };
        known.timeline().record_if(|| known.is_current(), stream, &entered)
    }
}
