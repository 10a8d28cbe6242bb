//! Streams, fences and captures: when memory that a stream has used may be used again.
//!
//! Each stream, and each branch of a capture, has a [`Timeline`]. This module knows nothing of
//! blocks or pages.

mod marks;
mod registered;
mod route;
mod table;
mod timeline;

pub use registered::{Lease, Named, register, unregister};
pub use route::{Route, Target};
pub use table::{Pinned, forget_context, is_complete, synchronize, timeline};
pub use timeline::{Freed, Timeline};
