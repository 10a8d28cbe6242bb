//! Gives each request a call stack: the calls that were under way on its thread.

use std::rc::Rc;

use foldhash::HashMap;

use super::events::{Change, Memory};
use crate::input::stacks::Stacks;

/// Outer calls past this many are left out, which bounds the work for a request.
const MAX_DEPTH: usize = 256;

/// A Python function, an operator or a `record_function` block.
pub struct Span {
    pub thread: usize,
    pub start: f64,
    pub end: f64,
    pub line: Rc<str>,
}

/// The events must be in order of time.
pub fn attach(events: &mut [Memory], mut spans: Vec<Span>, stacks: &mut Stacks) {
    spans.sort_by(|a, b| a.start.total_cmp(&b.start).then(b.end.total_cmp(&a.end)));
    let mut spans = spans.into_iter().peekable();
    let mut open = HashMap::<usize, Vec<Span>>::default();
    let close = |calls: &mut Vec<Span>, time| while calls.pop_if(|it| it.end < time).is_some() {};
    for event in events.iter_mut().filter(|event| !matches!(event.change, Change::Free(_))) {
        while let Some(span) = spans.next_if(|span| span.start <= event.time) {
            let calls = open.entry(span.thread).or_default();
            close(calls, span.start);
            calls.push(span);
        }
        let calls = open.entry(event.thread).or_default();
        close(calls, event.time);
        let calls = calls.iter().rev().take(MAX_DEPTH).filter(|span| span.end >= event.time);
        event.frames = stacks.stack(calls.map(|span| span.line.clone()).collect());
    }
}
