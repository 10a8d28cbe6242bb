//! Modules and kernels. No code is run: the four kernels of `tests/gpu/kernels.ptx` are modelled by
//! name, and any other is work that touches nothing.

use std::ffi::{c_char, c_void};

use super::arguments::{In, Out, valid};
use crate::error::Result;
use crate::model::{Work, lock};

const MODULE: u64 = 0x30d0_0000;
const SPIN: u64 = 0xf0c0_0010;
const FILL: u64 = 0xf0c0_0020;
const COUNT: u64 = 0xf0c0_0030;
const OTHER: u64 = 0xf0c0_0040;

/// The start of `CUlaunchConfig`.
#[repr(C)]
struct Launch {
    dimensions: [u32; 6],
    shared_bytes: u32,
    stream: u64,
}

driver_calls! {
    fn cuModuleLoadData(module: Out<u64>, image: In<u8>) {
        load(&module, &image)
    }

    fn cuModuleLoadDataEx(module: Out<u64>, image: In<u8>, _count: u32, _options: In<i32>, _values: In<c_void>) {
        load(&module, &image)
    }

    fn cuModuleLoad(module: Out<u64>, path: In<u8>) {
        load(&module, &path)
    }

    fn cuModuleUnload(module: u64) {
        valid(module == MODULE)
    }

    fn cuModuleGetFunction(function: Out<u64>, module: u64, name: In<c_char>) {
        valid(module == MODULE)?;
        function.put(match name.text()? {
            "bundle_spin" => SPIN,
            "bundle_fill" => FILL,
            "bundle_count" | "bundle_count_scattered" => COUNT,
            _ => OTHER,
        })
    }

    fn cuFuncSetAttribute(function: u64, _attribute: i32, _value: i32) {
        valid(function != 0)
    }

    /// Attribute 0 is the most threads in a block. The kernel needs nothing else.
    fn cuFuncGetAttribute(value: Out<i32>, attribute: i32, function: u64) {
        valid(function != 0)?;
        value.put(if attribute == 0 { 1024 } else { 0 })
    }

    fn cuFuncSetCacheConfig(function: u64, _config: i32) {
        valid(function != 0)
    }

    fn cuLaunchKernelEx / cuLaunchKernelEx_ptsz(
        launch: In<Launch>, function: u64, parameters: In<In<c_void>>, _extra: In<c_void>,
    ) {
        let launch = launch.get()?;
        valid(function != 0 && !launch.dimensions.contains(&0))?;
        lock().submit(launch.stream, work(function, &parameters)?)
    }

    fn cuLaunchKernel / cuLaunchKernel_ptsz(
        function: u64, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        _shared_bytes: u32, stream: u64, parameters: In<In<c_void>>, _extra: In<c_void>,
    ) {
        valid(function != 0 && ![grid_x, grid_y, grid_z, block_x, block_y, block_z].contains(&0))?;
        lock().submit(stream, work(function, &parameters)?)
    }
}

fn load(module: &Out<u64>, image: &In<u8>) -> Result {
    image.get()?;
    lock().current()?;
    module.put(MODULE)
}

fn work(function: u64, parameters: &In<In<c_void>>) -> Result<Work> {
    match function {
        SPIN => return Ok(Work::Spin),
        FILL | COUNT => {}
        _ => return Ok(Work::Nothing),
    }
    let wide = |index| parameters.at(index)?.of::<u64>().get();
    let (address, size, first) =
        (wide(0)?, wide(1)?.saturating_mul(4), parameters.at(2)?.of().get()?);
    require!(address.is_multiple_of(4), "address {address:#x} is not aligned for words");
    Ok(match function {
        FILL => Work::Fill { address, size, first, step: 1 },
        _ => Work::Count { address, size, first, counter: wide(3)? },
    })
}
