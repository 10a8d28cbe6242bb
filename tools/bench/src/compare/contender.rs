//! The allocators that are compared, and how each is started.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use cudasim_api::Cuda;
use serde::Serialize;
use vmmpool_cli::locate;

use crate::calls::{self, Calls};
use crate::direct;
use crate::machine::Driver;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    /// vmmpool
    Pool,
    /// PyTorch's default allocator
    Default,
    /// PyTorch's expandable segments
    Expandable,
    /// cuMemAlloc, which cudaMalloc calls
    Malloc,
    /// cuMemAllocAsync, which cudaMallocAsync calls
    MallocAsync,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pool => "pool",
            Self::Default => "default",
            Self::Expandable => "expandable",
            Self::Malloc => "cudaMalloc",
            Self::MallocAsync => "cudaMallocAsync",
        }
    }
}

/// What a run needs to know beside its trace.
pub struct Setup {
    pub driver: Driver,
    pub library: PathBuf,
    /// `torch_peer.cpp`, compiled.
    pub torch_peer: Option<PathBuf>,
    pub stream_bound: bool,
    /// A variable to set for the pool.
    pub variable: Option<(String, String)>,
}

impl Setup {
    /// Starts the driver and one allocator. The process must be fresh, with one thread.
    pub fn start(
        &self,
        contender: Contender,
        capacity: Option<u64>,
        check_races: bool,
    ) -> Result<(&'static Cuda, Calls)> {
        // SAFETY: the process has one thread until the driver starts.
        unsafe {
            for name in ["ALLOC_CONF", "CUDA_ALLOC_CONF", "NO_CUDA_MEMORY_CACHING"] {
                env::remove_var(format!("PYTORCH_{name}"));
            }
            if contender == Contender::Expandable {
                env::set_var("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True");
            }
            if let Some((name, value)) = &self.variable {
                env::set_var(name, value);
            }
        }
        let cuda = self.driver.start(capacity, check_races)?;
        let calls = match contender {
            Contender::Pool if self.stream_bound => Calls::stream_bound_pool(&self.library)?,
            Contender::Pool => Calls::pool(&self.library)?,
            Contender::Malloc => direct::plain(cuda),
            Contender::MallocAsync => direct::stream_ordered(cuda)?,
            Contender::Default | Contender::Expandable => {
                if cuda.sim().is_some() {
                    // Loaded first, they are what PyTorch gets under these names.
                    for name in ["libcudart.so.13", "libnvidia-ml.so.1"] {
                        calls::open(&locate::stand_in()?.with_file_name(name))?;
                    }
                }
                let peer = self.torch_peer.as_ref();
                Calls::torch(peer.context("PyTorch's allocators need --torch-peer")?)?
            }
        };
        Ok((cuda, calls))
    }
}
