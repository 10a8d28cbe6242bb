//! Finding the timeline of a stream that is not registered, if it has been met and does not capture.
//!
//! It owns nothing, and asks the driver only what `resolved` would. Invariant: an event goes on a
//! timeline only while that is still the stream's.

use super::captures;
use super::registered::StreamArg;
use super::table::{Key, KnownStream};
use crate::driver::{Capture, Stream};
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
        let context = if stream.is_default() { current.if_known()? } else { None };
        let key = match context {
            None if stream.is_default() => return Ok(None),
            Some(context) if stream == Stream::LEGACY => Key::Legacy { context: context.id, bound },
            _ if stream.capture()? != Capture::None => return Ok(None),
            _ => {
                captures::note_not_capturing(stream);
                Key::Stream { id: stream.id()?, bound }
            }
        };
        Ok(KnownStream::find(key).map(|known| Self { known, arg }))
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
