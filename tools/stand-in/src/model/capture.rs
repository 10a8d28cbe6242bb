//! Stream capture: recording steps, forks and joins, and everything that invalidates one.

use std::collections::HashMap;

use super::Driver;
use super::graphs::{Graph, Step};
use super::work::Work;
use crate::entry::thread::{self, CaptureMode};
use crate::error::{Code, Result};
use crate::time::Line;

/// A stream's place in a capture. The stream that began it is branch 0.
#[derive(Clone, Copy)]
pub struct Membership {
    pub capture: u64,
    branch: usize,
}

/// A point in a capture, as an event recorded there holds it.
#[derive(Clone)]
pub struct Mark {
    pub capture: u64,
    /// Counts the capture's `Step::Mark`s.
    index: usize,
    reach: Vec<u64>,
    tips: Vec<u64>,
}

struct Branch {
    /// `None` once the stream is destroyed.
    line: Option<Line>,
    context: usize,
    is_blocking: bool,
    /// How much of each branch's work this one is ordered after.
    reach: Vec<u64>,
    /// The nodes that its next one will depend on.
    tips: Vec<u64>,
}

pub struct Capture {
    id: u64,
    mode: CaptureMode,
    thread: u64,
    is_valid: bool,
    graph: u64,
    branches: Vec<Branch>,
    steps: Vec<Step>,
    marks: usize,
    /// Each node's dependencies. Nodes can be asked about only while the capture is open.
    nodes: HashMap<u64, Vec<u64>>,
}

/// The answer of `cuStreamGetCaptureInfo`.
#[derive(Default)]
pub struct CaptureInfo {
    pub status: i32,
    pub id: u64,
    pub graph: u64,
    /// The address and length of the stream's dependencies, good until its next operation.
    pub tips: (u64, u64),
}

impl Driver {
    fn capture(&mut self, id: u64) -> Option<&mut Capture> {
        self.captures.iter_mut().find(|capture| capture.id == id)
    }

    fn capture_of(&mut self, member: Membership) -> &mut Capture {
        self.capture(member.capture).expect("members leave when a capture ends")
    }

    /// Invalidates the captures that match, and fails with `code` if any does.
    fn forbid(&mut self, code: Code, matches: impl Fn(&Capture) -> bool) -> Result {
        let mut result = Ok(());
        for capture in self.captures.iter_mut().filter(|capture| matches(capture)) {
            self.tally.invalidated_captures += u64::from(std::mem::take(&mut capture.is_valid));
            result = Err(code);
        }
        result
    }

    pub(super) fn invalidate(&mut self, id: u64, code: Code) -> Code {
        self.forbid(code, |capture| capture.id == id).err().unwrap_or(code)
    }

    /// For the calls that CUDA names "potentially unsafe".
    pub fn check_unsafe_call(&mut self) -> Result {
        if self.captures.is_empty() {
            return Ok(());
        }
        let (me, my_mode) = (thread::id(), thread::capture_mode());
        self.forbid(Code::STREAM_CAPTURE_UNSUPPORTED, |capture| match (my_mode, capture.mode) {
            (CaptureMode::Relaxed, _) | (_, CaptureMode::Relaxed) => false,
            (CaptureMode::Global, CaptureMode::Global) => true,
            _ => capture.thread == me,
        })
    }

    pub fn forbid_captures_in(&mut self, context: usize) -> Result {
        self.forbid(Code::STREAM_CAPTURE_UNSUPPORTED, |capture| {
            capture.branches.iter().any(|branch| branch.context == context)
        })
    }

    /// The test for captures that make this line unusable, which only a legacy stream has.
    fn blocks(&self, line: Line) -> impl Fn(&Capture) -> bool + use<> {
        let (is_legacy, context) = (self.is_legacy(line), self.streams.lines[line].context);
        move |capture| {
            is_legacy
                && capture
                    .branches
                    .iter()
                    .any(|branch| branch.is_blocking && branch.context == context)
        }
    }

    /// Where an operation on the stream goes: into a capture, or to the device.
    pub(super) fn route(&mut self, line: Line) -> Result<Option<Membership>> {
        if self.captures.is_empty() {
            return Ok(None);
        }
        self.forbid(Code::STREAM_CAPTURE_IMPLICIT, self.blocks(line))?;
        let member = self.streams.lines[line].capture;
        match member {
            Some(member) if !self.capture_of(member).is_valid => {
                Err(Code::STREAM_CAPTURE_INVALIDATED)
            }
            member => Ok(member),
        }
    }

    /// The line of a stream, for a call that no capture tolerates.
    pub fn uncaptured_line(&mut self, stream: u64) -> Result<Line> {
        let line = self.line(stream)?;
        match self.route(line)? {
            Some(member) => Err(self.invalidate(member.capture, Code::STREAM_CAPTURE_UNSUPPORTED)),
            None => Ok(line),
        }
    }

    /// Harms no capture. An invalidated one gives no id and no graph.
    pub fn capture_info(&mut self, stream: u64) -> Result<CaptureInfo> {
        let line = self.line(stream)?;
        if self.captures.iter().any(self.blocks(line)) {
            return Err(Code::STREAM_CAPTURE_IMPLICIT);
        }
        let Some(member) = self.streams.lines[line].capture else {
            return Ok(CaptureInfo::default());
        };
        let capture = self.capture_of(member);
        if !capture.is_valid {
            return Ok(CaptureInfo { status: 2, ..CaptureInfo::default() });
        }
        let tips = &capture.branches[member.branch].tips;
        Ok(CaptureInfo {
            status: 1,
            id: capture.id,
            graph: capture.graph,
            tips: (tips.as_ptr() as u64, tips.len() as u64),
        })
    }

    pub fn dependencies(&self, node: u64) -> Result<&[u64]> {
        let found = self.captures.iter().find_map(|capture| capture.nodes.get(&node));
        found.map(Vec::as_slice).ok_or(Code::INVALID_VALUE)
    }

    pub fn begin_capture(&mut self, stream: u64, mode: CaptureMode) -> Result {
        let line = self.line(stream)?;
        if self.is_legacy(line) {
            return Err(Code::STREAM_CAPTURE_UNSUPPORTED);
        }
        if self.streams.lines[line].capture.is_some() {
            return Err(Code::ILLEGAL_STATE);
        }
        let (id, graph) = (self.new_id(), self.graphs.insert(Graph::default()));
        let (branches, steps) = (Vec::new(), Vec::new());
        self.captures.push(Capture {
            id,
            mode,
            thread: thread::id(),
            is_valid: true,
            graph,
            branches,
            steps,
            marks: 0,
            nodes: HashMap::new(),
        });
        self.enter_capture(line, id);
        Ok(())
    }

    fn enter_capture(&mut self, line: Line, id: u64) -> Membership {
        let stream = &self.streams.lines[line];
        let (context, is_blocking) = (stream.context, stream.is_blocking);
        let branches = &mut self.capture(id).expect("an open capture").branches;
        let member = Membership { capture: id, branch: branches.len() };
        branches.push(Branch {
            line: Some(line),
            context,
            is_blocking,
            reach: vec![0; member.branch + 1],
            tips: Vec::new(),
        });
        *self.streams.lines[line].capture.insert(member)
    }

    pub(super) fn capture_work(&mut self, member: Membership, work: Work) {
        let node = self.new_id();
        let capture = self.capture_of(member);
        let tips = std::mem::replace(&mut capture.branches[member.branch].tips, vec![node]);
        capture.nodes.insert(node, tips);
        capture.branches[member.branch].reach[member.branch] += 1;
        capture.steps.push(Step::Work { branch: member.branch, work });
    }

    pub(super) fn capture_mark(&mut self, member: Membership) -> Mark {
        let capture = self.capture_of(member);
        capture.steps.push(Step::Mark { branch: member.branch });
        capture.marks += 1;
        Mark {
            capture: capture.id,
            index: capture.marks - 1,
            reach: capture.branches[member.branch].reach.clone(),
            tips: capture.branches[member.branch].tips.clone(),
        }
    }

    /// A stream waits for a captured event, which brings it into the capture.
    pub(super) fn capture_wait(&mut self, line: Line, mark: &Mark) -> Result {
        let is_legacy = self.is_legacy(line);
        match self.capture(mark.capture) {
            None => return Err(Code::INVALID_VALUE),
            Some(Capture { is_valid: false, .. }) => return Err(Code::STREAM_CAPTURE_INVALIDATED),
            Some(_) if is_legacy => {
                return Err(self.invalidate(mark.capture, Code::STREAM_CAPTURE_IMPLICIT));
            }
            Some(_) => {}
        }
        let member = match self.streams.lines[line].capture {
            Some(member) if member.capture == mark.capture => member,
            Some(member) => {
                return self.forbid(Code::STREAM_CAPTURE_MERGE, |capture| {
                    [member.capture, mark.capture].contains(&capture.id)
                });
            }
            None => self.enter_capture(line, mark.capture),
        };
        let capture = self.capture_of(member);
        capture.steps.push(Step::Wait { branch: member.branch, mark: mark.index });
        let Branch { reach, tips, .. } = &mut capture.branches[member.branch];
        tips.extend(&mark.tips);
        tips.sort_unstable();
        tips.dedup();
        reach.resize(reach.len().max(mark.reach.len()), 0);
        for (mine, &theirs) in reach.iter_mut().zip(&mark.reach) {
            *mine = theirs.max(*mine);
        }
        Ok(())
    }

    pub fn end_capture(&mut self, stream: u64) -> Result<u64> {
        let line = self.line(stream)?;
        let member = self.streams.lines[line].capture.ok_or(Code::ILLEGAL_STATE)?;
        if member.branch != 0 {
            return Err(self.invalidate(member.capture, Code::STREAM_CAPTURE_UNMATCHED));
        }
        let capture = self.capture_of(member);
        let joined = |index: usize| capture.branches[0].reach.get(index).copied().unwrap_or(0);
        let fault = if capture.mode != CaptureMode::Relaxed && capture.thread != thread::id() {
            Some(Code::STREAM_CAPTURE_WRONG_THREAD)
        } else if !capture.is_valid {
            Some(Code::STREAM_CAPTURE_INVALIDATED)
        } else {
            let mut branches = capture.branches.iter().enumerate();
            branches
                .any(|(index, branch)| branch.reach[index] > joined(index))
                .then_some(Code::STREAM_CAPTURE_UNJOINED)
        };
        let fault = fault.map(|code| self.invalidate(member.capture, code));
        let graph = self.close_capture(member.capture);
        fault.map_or(Ok(graph), Err)
    }

    /// Gives the graph, which is already destroyed if the capture was invalid.
    fn close_capture(&mut self, id: u64) -> u64 {
        let position = self.captures.iter().position(|capture| capture.id == id);
        let capture = self.captures.swap_remove(position.expect("an open capture"));
        for line in capture.branches.iter().filter_map(|branch| branch.line) {
            self.streams.lines[line].capture = None;
        }
        let contexts = capture.branches.iter().map(|branch| branch.context).collect();
        self.graphs[capture.graph].complete(contexts, capture.steps);
        if !capture.is_valid {
            self.discard_graph(capture.graph);
        }
        capture.graph
    }

    /// The stream is being destroyed. A capture that it began can then never end well.
    pub(super) fn leave_capture(&mut self, line: Line) {
        let Some(member) = self.streams.lines[line].capture.take() else {
            return;
        };
        self.capture_of(member).branches[member.branch].line = None;
        if member.branch == 0 {
            self.invalidate(member.capture, Code::STREAM_CAPTURE_INVALIDATED);
            self.close_capture(member.capture);
        }
    }
}
