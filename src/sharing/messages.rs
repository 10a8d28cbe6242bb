//! What an importer asks and an exporter answers, as words of 64 bits. These are values.
//!
//! Each message starts with the request's number, so that a late answer is not taken for another's.
//! A lease is known by the number of the request that opened it.
#![forbid(unsafe_code)]

use crate::abi::pool_status;
use crate::driver::LegacyHandle;
use crate::heap::Token;
use crate::pages::PageId;

/// The most pages in one answer, and so the most descriptors that either side has for them at once.
pub const BATCH: usize = 32;
/// No message is longer.
pub const MOST_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Open {
        address: u64,
        token: Token,
    },
    /// The descriptors of a batch of pages, from the `first`.
    Fetch {
        lease: u64,
        first: u64,
    },
    Close {
        lease: u64,
    },
}

/// A page's id and size.
pub type Page = (PageId, u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The block lies `offset` bytes into pages of `bytes` in all, of which `first` is the first batch.
    OnPages {
        size: u64,
        offset: u64,
        bytes: u64,
        first: Vec<Page>,
    },
    InSlab {
        size: u64,
        offset: u64,
        id: PageId,
        handle: LegacyHandle,
    },
    /// It comes with a descriptor for each.
    Fetched(Vec<Page>),
    Closed,
    Refused(pool_status, String),
}

fn encode(head: &[u64], pages: &[Page]) -> Vec<u8> {
    let words = head.iter().copied().chain(pages.iter().flat_map(|&(id, size)| [id, size]));
    words.flat_map(u64::to_le_bytes).collect()
}

fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

fn pages(words: &[u64]) -> Vec<Page> {
    words.as_chunks().0.iter().map(|&[id, size]| (id, size)).collect()
}

impl Request {
    pub fn encode(self, number: u64) -> Vec<u8> {
        match self {
            Self::Open { address, token } => {
                encode(&[number, 0, address, (token >> 64) as u64, token as u64], &[])
            }
            Self::Fetch { lease, first } => encode(&[number, 1, lease, first], &[]),
            Self::Close { lease } => encode(&[number, 2, lease], &[]),
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<(u64, Self)> {
        Some(match words(bytes)[..] {
            [number, 0, address, high, low] => {
                (number, Self::Open { address, token: Token::from(high) << 64 | Token::from(low) })
            }
            [number, 1, lease, first] => (number, Self::Fetch { lease, first }),
            [number, 2, lease] => (number, Self::Close { lease }),
            _ => return None,
        })
    }
}

impl Answer {
    pub fn encode(&self, number: u64) -> Vec<u8> {
        match *self {
            Self::OnPages { size, offset, bytes, ref first } => {
                encode(&[number, 0, size, offset, bytes], first)
            }
            Self::InSlab { size, offset, id, handle } => {
                encode(&[&[number, 1, size, offset, id][..], &handle.0].concat(), &[])
            }
            Self::Fetched(ref pages) => encode(&[number, 2], pages),
            Self::Closed => encode(&[number, 3], &[]),
            Self::Refused(status, ref text) => {
                let head = encode(&[number, 4, status as u64], &[]);
                head.into_iter().chain(text.bytes()).take(MOST_BYTES).collect()
            }
        }
    }

    pub fn decode(message: &[u8]) -> Option<(u64, Self)> {
        let words = words(message);
        let answer = match *words.get(1..)? {
            [0, size, offset, bytes, ref first @ ..] => {
                Self::OnPages { size, offset, bytes, first: pages(first) }
            }
            [1, size, offset, id, ref handle @ ..] => {
                Self::InSlab { size, offset, id, handle: LegacyHandle(handle.try_into().ok()?) }
            }
            [2, ref fetched @ ..] => Self::Fetched(pages(fetched)),
            [3] => Self::Closed,
            [4, status @ 1..=0xffff, ..] => {
                Self::Refused(status as pool_status, String::from_utf8_lossy(&message[24..]).into())
            }
            _ => return None,
        };
        Some((words[0], answer))
    }
}
