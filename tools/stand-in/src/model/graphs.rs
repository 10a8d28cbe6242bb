//! Graphs, their executables, and the user objects that they keep alive.

use std::sync::Arc;

use super::work::Work;
use super::{Callback, Driver};
use crate::error::{Code, Result};
use crate::time::{Clock, Line};

pub enum Step {
    Work { branch: usize, work: Work },
    Mark { branch: usize },
    Wait { branch: usize, mark: usize },
}

/// What a capture recorded.
struct Program {
    /// Of each branch.
    contexts: Vec<usize>,
    steps: Vec<Step>,
}

#[derive(Clone, Default)]
pub struct Graph {
    /// `None` while it is being captured.
    program: Option<Arc<Program>>,
    /// User objects, and how many references to each.
    references: Vec<(u64, u64)>,
}

pub struct Executable {
    program: Arc<Program>,
    references: Vec<(u64, u64)>,
    /// A timeline for each branch. Launches of one executable never overlap, so they share these.
    lines: Vec<Line>,
}

pub struct UserObject {
    destructor: Callback,
    /// Held by the program, and by graphs and executables.
    own_references: u64,
    graph_references: u64,
    /// The launches that the destructor must wait for.
    launches: Clock,
}

impl Graph {
    pub(super) fn complete(&mut self, contexts: Vec<usize>, steps: Vec<Step>) {
        self.program = Some(Arc::new(Program { contexts, steps }));
    }
}

impl Driver {
    fn graph(&mut self, handle: u64) -> Result<&mut Graph> {
        let graph = self.graphs.get_mut(handle);
        graph
            .ok_or_else(|| broken!(INVALID_VALUE, "graph {handle:#x} was destroyed, or never made"))
    }

    fn program(&mut self, graph: u64) -> Result<Arc<Program>> {
        self.graph(graph)?.program.clone().ok_or(Code::ILLEGAL_STATE)
    }

    fn executable(&self, handle: u64) -> Result<&Executable> {
        let executable = self.executables.get(handle);
        executable.ok_or_else(|| {
            broken!(INVALID_VALUE, "executable graph {handle:#x} was destroyed, or never made")
        })
    }

    fn copy_references(&mut self, graph: u64) -> Vec<(u64, u64)> {
        let references = self.graphs[graph].references.clone();
        for &(object, count) in &references {
            self.objects[object].graph_references += count;
        }
        references
    }

    fn drop_references(&mut self, references: Vec<(u64, u64)>, launches: &Clock) {
        for (handle, count) in references {
            let object = &mut self.objects[handle];
            object.graph_references -= count;
            object.launches.join(launches.stamps(), &self.time);
            self.collect_object(handle);
        }
    }

    pub fn count_nodes(&mut self, graph: u64) -> Result<usize> {
        Ok(self
            .program(graph)?
            .steps
            .iter()
            .filter(|step| matches!(step, Step::Work { .. }))
            .count())
    }

    pub fn clone_graph(&mut self, graph: u64) -> Result<u64> {
        let clone =
            Graph { program: Some(self.program(graph)?), references: self.copy_references(graph) };
        Ok(self.graphs.insert(clone))
    }

    pub fn destroy_graph(&mut self, graph: u64) -> Result {
        self.program(graph)?;
        self.discard_graph(graph);
        Ok(())
    }

    pub(super) fn discard_graph(&mut self, graph: u64) {
        if let Some(graph) = self.graphs.remove(graph) {
            self.drop_references(graph.references, &Clock::default());
        }
    }

    pub fn instantiate(&mut self, graph: u64) -> Result<u64> {
        let program = self.program(graph)?;
        if program.contexts.iter().any(|&context| !self.contexts[context].is_alive) {
            return Err(Code::CONTEXT_IS_DESTROYED);
        }
        let lines =
            program.contexts.iter().map(|&context| self.open_stream(context, false, 0)).collect();
        let references = self.copy_references(graph);
        Ok(self.executables.insert(Executable { program, references, lines }))
    }

    pub fn destroy_executable(&mut self, handle: u64) -> Result {
        self.executable(handle)?;
        let executable = self.executables.remove(handle).expect("checked above");
        self.discard_executable(executable);
        Ok(())
    }

    pub(super) fn destroy_executables_of(&mut self, context: usize) {
        for executable in
            self.executables.extract(|executable| executable.program.contexts.contains(&context))
        {
            self.discard_executable(executable);
        }
    }

    fn discard_executable(&mut self, executable: Executable) {
        self.drop_references(executable.references, &self.stream_clock(executable.lines[0]));
        executable.lines.into_iter().for_each(|line| self.close_stream(line));
    }

    pub fn launch(&mut self, handle: u64, stream: u64) -> Result {
        let executable = self.executable(handle)?;
        let (program, lines) = (Arc::clone(&executable.program), executable.lines.clone());
        let line = self.uncaptured_line(stream)?;
        self.begin_operation(line);
        self.order_after(lines[0], &self.stream_clock(line));
        for &branch in &lines {
            self.streams.lines[branch].latency = self.streams.lines[line].latency;
        }
        let mut marks = Vec::new();
        for step in &program.steps {
            match *step {
                Step::Work { branch, work } => self.execute(lines[branch], work),
                Step::Mark { branch } => marks.push(self.stream_clock(lines[branch])),
                Step::Wait { branch, mark } => self.order_after(lines[branch], &marks[mark]),
            }
        }
        self.order_after(line, &self.stream_clock(lines[0]));
        Ok(())
    }

    pub fn create_object(&mut self, destructor: Callback, references: u64) -> u64 {
        self.objects.insert(UserObject {
            destructor,
            own_references: references,
            graph_references: 0,
            launches: Clock::default(),
        })
    }

    /// An object to which the program holds at least `count` references.
    fn owned_object(&mut self, handle: u64, count: u64) -> Result<&mut UserObject> {
        let object = self.objects.get_mut(handle).filter(|object| object.own_references >= count);
        object.ok_or_else(|| {
            broken!(
                INVALID_VALUE,
                "the program does not hold {count} of the references to user object {handle:#x}"
            )
        })
    }

    pub fn retain_object(&mut self, handle: u64, count: u64) -> Result {
        self.owned_object(handle, 1)?.own_references += count;
        Ok(())
    }

    pub fn release_object(&mut self, handle: u64, count: u64) -> Result {
        self.owned_object(handle, count)?.own_references -= count;
        self.collect_object(handle);
        Ok(())
    }

    /// With `is_moved`, the references are the program's own, handed over.
    pub fn attach_object(&mut self, graph: u64, handle: u64, count: u64, is_moved: bool) -> Result {
        self.graph(graph)?;
        let moved = if is_moved { count } else { 0 };
        let object = self.owned_object(handle, moved.max(1))?;
        object.own_references -= moved;
        object.graph_references += count;
        self.graphs[graph].references.push((handle, count));
        Ok(())
    }

    fn collect_object(&mut self, handle: u64) {
        if self.objects[handle].own_references + self.objects[handle].graph_references == 0 {
            let object = self.objects.remove(handle).expect("indexed above");
            self.schedule(object.destructor, object.launches, None);
        }
    }
}
