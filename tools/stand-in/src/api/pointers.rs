//! Questions about an address.

use std::ffi::c_void;

use super::arguments::{In, Out};
use crate::error::{Code, Result};
use crate::memory::{Kind, Region};
use crate::model::{context_handle, lock};

driver_calls! {
    fn cuMemGetAddressRange_v2(base: Out<u64>, size: Out<u64>, address: u64) {
        let driver = lock();
        driver.current()?;
        let (start, region) = driver.memory.find(address).ok_or(Code::NOT_FOUND)?;
        base.offer(start);
        size.offer(region.size);
        Ok(())
    }

    fn cuPointerGetAttribute(value: Out<c_void>, attribute: i32, address: u64) {
        let driver = lock();
        let found = driver.memory.find(address).ok_or(Code::INVALID_VALUE)?;
        answer(&value, attribute, address, Some(found))
    }

    /// This form answers for an address that the driver does not know, too.
    fn cuPointerGetAttributes(count: u32, attributes: In<i32>, values: In<Out<c_void>>, address: u64) {
        let driver = lock();
        let found = driver.memory.find(address);
        (0..count as usize).try_for_each(|index| answer(&values.at(index)?, attributes.at(index)?, address, found))
    }
}

/// By the numbers of `CUpointer_attribute`.
fn answer(
    value: &Out<c_void>,
    attribute: i32,
    address: u64,
    found: Option<(u64, &Region)>,
) -> Result {
    let wide = |get: &dyn Fn(u64, &Region) -> u64| {
        value.of().put(found.map_or(0, |(start, region)| get(start, region)))
    };
    let is = |kind| found.is_some_and(|(_, region)| region.kind == kind);
    match attribute {
        1 => wide(&|_, region| region.context.map_or(0, context_handle)),
        2 => {
            value.of::<u32>().put(if is(Kind::Pinned) { 1 } else { 2 * u32::from(found.is_some()) })
        }
        3 => wide(&|_, _| address),
        4 => wide(&|_, _| {
            if is(Kind::Pinned) || is(Kind::Managed) { address } else { 0 }
        }),
        7 => wide(&|_, region| region.physical),
        8 => value.of::<u32>().put(is(Kind::Managed).into()),
        9 => value.of::<i32>().put(found.map_or(-2, |(_, region)| region.device as i32)),
        10 => value.of::<u32>().put(is(Kind::Plain).into()),
        11 => wide(&|start, _| start),
        12 => wide(&|_, region| region.size),
        _ => Err(Code::NOT_SUPPORTED),
    }
}
