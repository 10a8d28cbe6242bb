//! The driver that a run is on, and the host that a time came from.

use std::{env, fs, thread};

use anyhow::{Result, ensure};
use cudasim_api::Cuda;
use vmmpool_cli::isolate;
use vmmpool_cli::replay::{self, LAG};
use vmmpool_cli::size::{GIB, MIB};

/// The stand-in's device when a run asks for no size.
pub const ROOMY: u64 = 80 * GIB;

pub enum Driver {
    /// The stand-in that is built with the benchmarks. It counts every call.
    StandIn,
    /// Whatever `libcuda.so.1` the loader finds, asked only what a GPU's driver can tell.
    Installed { label: String },
}

impl Driver {
    /// A GPU if there is one.
    pub fn find() -> Self {
        let label = isolate::run(|| {
            let cuda = replay::gpu()?;
            let (name, free) = (cuda.device_name(0)?, cuda.mem_info()?.0 as f64 / GIB as f64);
            Ok(match cuda.sim() {
                Some(_) => "the stand-in driver, used as a GPU would be".to_owned(),
                None => format!("a GPU ({name}, {free:.1} GiB free)"),
            })
        });
        label.map_or(Self::StandIn, |label| Self::Installed { label })
    }

    pub fn label(&self) -> &str {
        match self {
            Self::StandIn => "the stand-in driver, not a GPU",
            Self::Installed { label } => label,
        }
    }

    pub fn counts_calls(&self) -> bool {
        matches!(self, Self::StandIn)
    }

    /// Starts the driver in this process, on a device of `capacity` or a roomy one. A GPU is made
    /// smaller by allocating the rest, and cannot be made larger.
    pub fn start(&self, capacity: Option<u64>, check_races: bool) -> Result<&'static Cuda> {
        let cuda = match self {
            Self::StandIn => replay::stand_in(capacity.unwrap_or(ROOMY), LAG)?,
            Self::Installed { .. } => {
                let cuda = replay::gpu()?;
                let free = cuda.mem_info()?.0 as u64;
                let rest = free.saturating_sub(capacity.unwrap_or(free)) / (2 * MIB) * (2 * MIB);
                if rest > 0 {
                    cuda.mem_alloc(rest as usize)?;
                    let left = cuda.mem_info()?.0 as u64;
                    ensure!(left <= free - rest / 2, "the GPU could not be made smaller");
                }
                cuda
            }
        };
        if let Some(sim) = cuda.sim() {
            sim.set("latency", LAG);
            sim.set("races", check_races.into());
        }
        Ok(Box::leak(Box::new(cuda)))
    }
}

/// Prints what the figures come from.
pub fn introduce(driver: &Driver) {
    println!("Every figure is from {}. Host: {}.", driver.label(), host());
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("VMMPOOL_") || name.starts_with("CUDASIM_") {
            println!("Not the default settings: {name}={}", value.display());
        }
    }
}

/// The processor, and how busy it is.
fn host() -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let (cpus, load) = (read("/proc/cpuinfo"), read("/proc/loadavg"));
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name"));
    format!(
        "{}, {} cores, load {}",
        model.map_or(env::consts::ARCH, |name| name.trim_matches([' ', '\t', ':'])),
        thread::available_parallelism().map_or(1, usize::from),
        load.split(' ').next().unwrap_or_default()
    )
}
