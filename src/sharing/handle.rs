//! The 128 bytes of a `pool_ipc_handle_t`. These are values: they touch nothing.
//!
//! Invariant: every version starts with the magic and its number, and ends with a checksum of the rest.
#![forbid(unsafe_code)]

use std::ops::Range;

use crate::abi::pool_ipc_handle_t;
use crate::error::{Error, Result};
use crate::heap::Token;

const MAGIC: &[u8] = b"vmmpool";
/// Of the handle and of the messages alike.
const VERSION: u8 = 1;

const VERSION_AT: usize = 7;
const EXPORTER: Range<usize> = 8..24;
const TOKEN: Range<usize> = 24..40;
const ADDRESS: Range<usize> = 40..48;
const CHECKSUM: Range<usize> = 124..128;

/// The random name of an exporter's socket.
pub type ExporterName = u128;

/// All zeros stand for NULL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle {
    pub exporter: ExporterName,
    pub token: Token,
    /// In the exporter.
    pub address: u64,
}

fn checksum(bytes: &[u8; 128]) -> [u8; 4] {
    crc32fast::hash(&bytes[..CHECKSUM.start]).to_le_bytes()
}

impl Handle {
    pub fn to_bytes(self) -> pool_ipc_handle_t {
        let mut bytes = [0; 128];
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        bytes[VERSION_AT] = VERSION;
        bytes[EXPORTER].copy_from_slice(&self.exporter.to_le_bytes());
        bytes[TOKEN].copy_from_slice(&self.token.to_le_bytes());
        bytes[ADDRESS].copy_from_slice(&self.address.to_le_bytes());
        let sum = checksum(&bytes);
        bytes[CHECKSUM].copy_from_slice(&sum);
        pool_ipc_handle_t { bytes }
    }

    pub fn from_bytes(pool_ipc_handle_t { bytes }: &pool_ipc_handle_t) -> Result<Self> {
        let version = bytes[VERSION_AT];
        let fault = if !bytes.starts_with(MAGIC) {
            "did not come from pool_export, or its start is garbled".to_owned()
        } else if bytes[CHECKSUM] != checksum(bytes) {
            "is cut short or garbled: all 128 bytes are needed, zeros too".to_owned()
        } else if version != VERSION {
            format!(
                "has version {version}, and this vmmpool reads {VERSION}: use one release in both processes"
            )
        } else {
            let number = |at: Range<usize>| {
                bytes[at].iter().rev().fold(0, |number, &byte| number << 8 | u128::from(byte))
            };
            let address = number(ADDRESS) as u64;
            return Ok(Self { exporter: number(EXPORTER), token: number(TOKEN), address });
        };
        Err(Error::invalid_argument(format!("the handle {fault}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_is_read_back_and_no_changed_or_cut_one_is_believed() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let handle = Handle {
                exporter: random.u128(..),
                token: random.u128(..),
                address: random.u64(..),
            };
            let (whole, mut other) = (handle.to_bytes(), handle.to_bytes());
            assert_eq!(Handle::from_bytes(&whole).unwrap(), handle);
            match random.u8(..3) {
                0 => (0..random.u8(1..6))
                    .for_each(|_| other.bytes[random.usize(..128)] = random.u8(..)),
                1 => other.bytes[random.usize(..128)..].fill(0),
                _ => other.bytes[random.usize(..128)..].fill_with(|| random.u8(..)),
            }
            assert_eq!(Handle::from_bytes(&other).is_ok(), other == whole);
        }
    }

    #[test]
    fn another_version_is_named() {
        let mut handle = Handle::default().to_bytes();
        handle.bytes[VERSION_AT] = 9;
        let sum = checksum(&handle.bytes);
        handle.bytes[CHECKSUM].copy_from_slice(&sum);
        assert!(Handle::from_bytes(&handle).unwrap_err().to_string().contains("version 9"));
    }
}
