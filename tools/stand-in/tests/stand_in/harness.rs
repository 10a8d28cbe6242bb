//! Runs each case in a process of its own, since a case may rightly end in an abort.

use std::cell::Cell;
use std::ops::Deref;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use cudasim_api::{Cuda, FOREVER, Sim};

pub const MIB: usize = 1 << 20;
pub const PAGE: usize = 2 * MIB;

pub struct Gpu {
    cuda: Cuda,
    pub sim: Sim,
}

impl Deref for Gpu {
    type Target = Cuda;

    fn deref(&self) -> &Cuda {
        &self.cuda
    }
}

impl Gpu {
    /// Reserves addresses, and maps one accessible page at each.
    pub fn pages(&self, count: usize) -> u64 {
        let base = self.address_reserve(count * PAGE).unwrap();
        for index in 0..count {
            let handle = self.mem_create(PAGE, 0).unwrap();
            self.mem_map(base + (index * PAGE) as u64, PAGE, handle).unwrap();
            self.mem_release(handle).unwrap();
        }
        self.mem_set_access(base, count * PAGE, 0).unwrap();
        base
    }
}

/// Runs the test again in a child, where only this case is carried out. Gives `None` there.
pub fn run(variables: &[(&str, &str)], case: impl FnOnce(&Gpu)) -> Option<Output> {
    thread_local!(static CASES: Cell<u32> = const { Cell::new(0) });
    let number = CASES.replace(CASES.get() + 1).to_string();
    let program = std::env::current_exe().unwrap();
    if let Ok(wanted) = std::env::var("STAND_IN_CASE") {
        if wanted == number {
            let cuda = Cuda::open(program.with_file_name("../sim/libcuda.so.1"))
                .expect("run `make sim` first");
            case(&Gpu { sim: *cuda.sim().unwrap(), cuda });
            println!("the case ran to its end");
            std::process::exit(0);
        }
        return None;
    }
    let mut child = Command::new(program);
    child.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    Some(child.env("STAND_IN_CASE", number).envs(variables.iter().copied()).output().unwrap())
}

pub fn assert_passed(output: Option<Output>) {
    let Some(output) = output else { return };
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(String::from_utf8_lossy(&output.stdout).contains("the case ran to its end"));
}

pub fn assert_stopped(message: &str, output: Option<Output>) {
    let Some(output) = output else { return };
    let errors = String::from_utf8_lossy(&output.stderr);
    let is_said =
        errors.lines().any(|line| line.starts_with("cudasim: ") && line.contains(message));
    assert!(is_said, "wanted {message:?}, got {errors:?}");
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
}

/// Two devices with real bytes, the first current; work runs until it is waited for.
fn started(case: impl FnOnce(&Gpu)) -> Option<Output> {
    run(&[], |gpu| {
        gpu.sim.set("devices", 2);
        gpu.sim.set("bytes", 1);
        gpu.sim.set("latency", FOREVER);
        gpu.use_device(0).unwrap();
        case(gpu);
    })
}

pub fn passes(case: impl FnOnce(&Gpu)) {
    assert_passed(started(case));
}

pub fn stops(message: &str, case: impl FnOnce(&Gpu)) {
    assert_stopped(message, started(case));
}

/// A case is stopped when it is told to be careless, and its careful twin is not.
pub fn twins(message: &str, case: impl Fn(&Gpu, bool)) {
    passes(|gpu| case(gpu, true));
    stops(message, |gpu| case(gpu, false));
}
