//! Which back ends, streams and settings a test runs on.

use std::path::PathBuf;
use std::sync::LazyLock;

use super::process::{self, Ended};
use super::{Kind, Rig};

/// A way of getting physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Pages,
    /// The driver has no virtual memory calls.
    Slabs,
    /// It has, but refuses every reservation.
    NoAddresses,
    Managed,
    Fixed,
    /// Not among `ALL`, since it shares the fixed kind's code above the driver's calls.
    Network,
    /// `VMMPOOL_FIXED=1`.
    AllFixed,
    /// `VMMPOOL_SANITIZE=1`.
    Sanitize,
}

impl Backend {
    /// Those that keep freed memory for reuse.
    pub const CACHING: &[Self] = Self::ALL.split_last().unwrap().1;
    /// Those that cut many blocks from one piece of memory.
    pub const SPLITTING: &[Self] = &[Self::Pages, Self::Slabs, Self::NoAddresses, Self::Managed];
    pub const ALL: &[Self] = &[
        Self::Pages,
        Self::Slabs,
        Self::NoAddresses,
        Self::Managed,
        Self::Fixed,
        Self::AllFixed,
        Self::Sanitize,
    ];

    pub fn kind(self) -> Kind {
        match self {
            Self::Managed => Kind::Managed,
            Self::Fixed => Kind::Fixed,
            Self::Network => Kind::Network,
            _ => Kind::Device,
        }
    }

    fn variable(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Slabs => Some(("CUDASIM_VMM", "0")),
            Self::NoAddresses => Some(("CUDASIM_MAX_RESERVATION", "0")),
            Self::AllFixed => Some(("VMMPOOL_FIXED", "1")),
            Self::Sanitize => Some(("VMMPOOL_SANITIZE", "1")),
            Self::Pages | Self::Managed | Self::Fixed | Self::Network => None,
        }
    }
}

/// Work never finishes by itself, and a full device refuses managed memory too.
const DEFAULTS: [(&str, &str); 2] =
    [("CUDASIM_LATENCY", "forever"), ("CUDASIM_OVERSUBSCRIBE", "0")];

const LATER_FUNCTIONS: [&str; 3] =
    ["cuStreamGetCaptureInfo_v3\0", "cuGraphNodeGetDependencies_v2\0", "cuCtxRecordEvent\0"];

/// A test runs once for each back end, on ordinary and again on registered streams.
#[derive(Clone)]
pub struct Setup {
    backends: Vec<Backend>,
    registered: Vec<bool>,
    variables: Vec<(String, String)>,
    label: String,
    cold: bool,
    tool: &'static [&'static str],
}

impl Setup {
    pub fn on(backends: &[Backend]) -> Self {
        Self {
            backends: backends.into(),
            registered: vec![false, true],
            variables: DEFAULTS.map(|(name, value)| (name.into(), value.into())).into(),
            label: String::new(),
            cold: false,
            tool: &[],
        }
    }

    pub fn all() -> Self {
        Self::on(Backend::ALL)
    }

    pub fn caching() -> Self {
        Self::on(Backend::CACHING)
    }

    pub fn pages() -> Self {
        Self::on(&[Backend::Pages])
    }

    pub fn ordinary(self) -> Self {
        Self { registered: vec![false], ..self }
    }

    pub fn registered(self) -> Self {
        Self { registered: vec![true], ..self }
    }

    /// Nothing has called the driver when the test begins. Otherwise device 0 is current.
    pub fn cold(self) -> Self {
        Self { cold: true, ..self }.ordinary()
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.into(), value.to_string()));
        self
    }

    /// Tells apart the cases of a loop that differ in more than their settings.
    pub fn label(self, label: impl std::fmt::Debug) -> Self {
        Self { label: format!(" {label:?}"), ..self }
    }

    /// Runs each case under a command, such as valgrind.
    pub fn under(self, tool: &'static [&'static str]) -> Self {
        Self { tool, ..self }
    }

    /// Every large page is one `PAGE`, for tests that count pages.
    pub fn even_pages(self) -> Self {
        self.env("VMMPOOL_PAGE_SIZE", super::PAGE)
    }

    pub fn capacity(self, bytes: u64) -> Self {
        self.env("CUDASIM_CAPACITY", bytes)
    }

    pub fn devices(self, count: u32) -> Self {
        self.env("CUDASIM_DEVICES", count)
    }

    pub fn limit(self, bytes: u64) -> Self {
        self.env("VMMPOOL_LIMIT", bytes)
    }

    /// On a copy of the stand-in that lacks what came after CUDA 12.0.
    pub fn old_driver(self) -> Self {
        static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
            let path = process::release_folder().join("sim/libcuda-12.0.so");
            if process::current_case().is_none() {
                let mut bytes = std::fs::read(process::driver()).unwrap();
                for name in LATER_FUNCTIONS {
                    let at = bytes.windows(name.len()).position(|found| found == name.as_bytes());
                    bytes[at.unwrap()] = b'x';
                }
                std::fs::write(&path, bytes).unwrap();
            }
            path
        });
        self.env("TEST_DRIVER", PATH.display())
    }

    /// Device memory keeps what is written to it.
    pub fn bytes(self) -> Self {
        self.env("CUDASIM_BYTES", 1)
    }

    /// Runs each case, and hands `judge` its name and how it ended. In the process of a case, it
    /// runs `body` if that case is one of these, and otherwise nothing.
    pub fn judge(&self, body: impl Fn(&'static Rig), mut judge: impl FnMut(String, Ended)) {
        let current = process::current_case();
        // `TEST_QUICK` keeps to the first back end.
        let count = if std::env::var_os("TEST_QUICK").is_some() { 1 } else { usize::MAX };
        for &backend in self.backends.iter().take(count) {
            for &registered in &self.registered {
                let streams = if registered { "registered" } else { "ordinary" };
                let name = format!(
                    "{backend:?} {streams}{} {:?}",
                    self.label,
                    &self.variables[DEFAULTS.len()..]
                );
                if current.is_none() {
                    let mut command = process::case(&name, self.tool);
                    command.envs(self.variables.clone()).envs(backend.variable());
                    judge(name, process::run(command));
                } else if current == Some(name) {
                    // A panic on any thread ends the case, whoever waits for that thread.
                    std::panic::set_hook(Box::new(|panic| {
                        eprintln!("{panic}");
                        std::process::abort();
                    }));
                    let rig = Box::leak(Box::new(Rig::open(backend, registered, self.cold)));
                    super::peer::serve_if_peer(rig);
                    body(rig);
                    assert_eq!(rig.sim.counts().invalidated_captures, 0);
                    process::pass();
                }
            }
        }
    }

    /// Each case must pass. Gives what they printed.
    pub fn run(&self, body: impl Fn(&'static Rig)) -> Vec<String> {
        let mut outputs = Vec::new();
        self.judge(body, |name, ended| {
            assert!(ended.passed(), "{name}: {}\n{}", ended.status, ended.output);
            outputs.push(ended.output);
        });
        outputs
    }

    /// The stand-in must stop each case, just after it has printed "armed".
    pub fn is_stopped(&self, body: impl Fn(&'static Rig)) {
        self.judge(body, |name, ended| {
            let stopped = ended.output.contains("armed\ncudasim:") && !ended.status.success();
            assert!(stopped, "{name} was not stopped:\n{}", ended.output);
        });
    }
}
