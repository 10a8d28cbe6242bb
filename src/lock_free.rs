//! Tables that warm calls read without a lock. Everything in them lives as long as the process.
//!
//! They touch nothing but themselves. A reader never sees a half-written entry.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, fence};

use once_cell::race::OnceBox;

use crate::sync::Lock;

/// An `Option<&'static T>` that threads share.
pub struct AtomicRef<T: 'static>(AtomicPtr<T>, PhantomData<&'static T>);

impl<T> AtomicRef<T> {
    pub const fn none() -> Self {
        Self(AtomicPtr::new(null_mut()), PhantomData)
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: `set` stores only NULL and static references.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    pub fn set(&self, value: Option<&'static T>) {
        self.0
            .store(value.map_or(null_mut(), |value| std::ptr::from_ref(value).cast_mut()), Release);
    }
}

/// An array that grows without moving: chunk `n` has `2^n` entries.
pub struct GrowingArray<T: 'static>([OnceBox<Vec<AtomicRef<T>>>; 32]);

impl<T> GrowingArray<T> {
    pub const fn new() -> Self {
        Self([const { OnceBox::new() }; 32])
    }

    #[inline(always)]
    fn chunk_and_offset(index: u32) -> (usize, usize) {
        let chunk = (u64::from(index) + 1).ilog2() as usize;
        (chunk, index as usize + 1 - (1 << chunk))
    }

    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&'static T> {
        let (chunk, offset) = Self::chunk_and_offset(index);
        self.0.get(chunk)?.get()?[offset].get()
    }

    pub fn set(&self, index: u32, value: &'static T) {
        let (chunk, offset) = Self::chunk_and_offset(index);
        let empty = || Box::new((0..1usize << chunk).map(|_| AtomicRef::none()).collect());
        self.0[chunk].get_or_init(empty)[offset].set(Some(value));
    }
}

struct Entry<T: 'static> {
    key: AtomicU64,
    value: AtomicRef<T>,
}

impl<T> Entry<T> {
    fn copy_from(&self, other: &Self) {
        self.key.store(other.key.load(Relaxed), Relaxed);
        self.value.set(other.value.get());
    }
}

/// A sorted map that seldom changes. A reader takes the writers' lock only if it overlaps a change.
pub struct SortedMap<T: 'static> {
    /// Odd during a change.
    version: AtomicU64,
    len: AtomicUsize,
    /// An outgrown array is leaked, as a reader may be in it. Together they are smaller than this one.
    entries: AtomicRef<Vec<Entry<T>>>,
    writing: Lock<()>,
}

impl<T> SortedMap<T> {
    pub const fn new() -> Self {
        let (version, len) = (AtomicU64::new(0), AtomicUsize::new(0));
        Self { version, len, entries: AtomicRef::none(), writing: Lock::new(()) }
    }

    /// The entry with the greatest key that is at most `key`.
    #[inline(always)]
    pub fn at_or_before(&self, key: u64) -> Option<(u64, &'static T)> {
        let version = self.version.load(SeqCst);
        let found = self.search(key);
        fence(Acquire);
        if self.version.load(Relaxed) == version & !1 { found } else { self.search_locked(key) }
    }

    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<&'static T> {
        self.at_or_before(key).filter(|&(found, _)| found == key).map(|(_, value)| value)
    }

    #[cold]
    fn search_locked(&self, key: u64) -> Option<(u64, &'static T)> {
        let _writing = self.writing.lock();
        self.search(key)
    }

    #[inline(always)]
    fn filled(&self) -> &'static [Entry<T>] {
        self.entries.get().and_then(|all| all.get(..self.len.load(Relaxed))).unwrap_or_default()
    }

    /// During a change the answer may be wrong, but it is never unsafe.
    #[inline(always)]
    fn search(&self, key: u64) -> Option<(u64, &'static T)> {
        let filled = self.filled();
        let is_at_or_before = |entry: &Entry<T>| entry.key.load(Relaxed) <= key;
        // Most programs' maps have one entry, or ask for their newest.
        let entry = match filled.last()? {
            last if is_at_or_before(last) => last,
            _ => filled[..filled.partition_point(is_at_or_before)].last()?,
        };
        Some((entry.key.load(Relaxed), entry.value.get()?))
    }

    /// Sets a key's value, or removes the key.
    pub fn set(&self, key: u64, value: Option<&'static T>) {
        let _writing = self.writing.lock();
        let filled = self.filled();
        let at = filled.partition_point(|entry| entry.key.load(Relaxed) < key);
        let present = filled.get(at).filter(|entry| entry.key.load(Relaxed) == key);
        if present.and_then(|entry| entry.value.get()).map(std::ptr::from_ref)
            == value.map(std::ptr::from_ref)
        {
            return;
        }
        self.version.fetch_add(1, SeqCst);
        fence(Release);
        match (present, value) {
            (Some(entry), Some(_)) => entry.value.set(value),
            (Some(_), None) => {
                filled[at..].windows(2).for_each(|pair| pair[0].copy_from(&pair[1]));
                self.len.store(filled.len() - 1, Relaxed);
            }
            (None, _) => {
                let longer = self.lengthen();
                longer[at..].windows(2).rev().for_each(|pair| pair[1].copy_from(&pair[0]));
                longer[at].key.store(key, Relaxed);
                longer[at].value.set(value);
            }
        }
        self.version.fetch_add(1, SeqCst);
    }

    /// Adds an entry at the end, and gives all of them.
    fn lengthen(&self) -> &'static [Entry<T>] {
        let filled = self.filled();
        if self.entries.get().is_none_or(|all| all.len() == filled.len()) {
            let empty = |_| Entry { key: 0.into(), value: AtomicRef::none() };
            let doubled: Vec<_> = (0..(2 * filled.len()).max(8)).map(empty).collect();
            doubled.iter().zip(filled).for_each(|(to, from)| to.copy_from(from));
            self.entries.set(Some(Box::leak(Box::new(doubled))));
        }
        self.len.store(filled.len() + 1, Relaxed);
        self.filled()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::atomic::AtomicBool;

    use super::*;

    fn leaked(number: u64) -> &'static u64 {
        Box::leak(Box::new(number))
    }

    #[test]
    fn an_array_gives_what_was_set_and_nothing_else() {
        let array = GrowingArray::new();
        (0..1000).step_by(3).for_each(|index| array.set(index, leaked(index.into())));
        for index in (0..2000).chain([u32::MAX]) {
            let expected = (index < 1000 && index % 3 == 0).then_some(u64::from(index));
            assert_eq!(array.get(index).copied(), expected);
        }
    }

    #[test]
    fn a_map_agrees_with_the_standard_one() {
        let (map, mut model, mut random) =
            (SortedMap::new(), BTreeMap::new(), fastrand::Rng::with_seed(1));
        for step in 0..20_000 {
            let (key, value) = (random.u64(..200), random.bool().then(|| leaked(step)));
            map.set(key, value);
            match value {
                Some(value) => model.insert(key, value),
                None => model.remove(&key),
            };
            let key = random.u64(..210);
            let expected = model.range(..=key).next_back().map(|(&key, &value)| (key, value));
            assert_eq!(map.at_or_before(key), expected);
        }
    }

    #[test]
    fn a_reader_finds_a_lasting_entry_while_others_shift_it() {
        let (map, done, other) = (SortedMap::new(), AtomicBool::new(false), leaked(0));
        map.set(1000, Some(leaked(7)));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for value in [Some(other), None].into_iter().cycle().take(4000) {
                    (0..50).for_each(|key| map.set(key, value));
                }
                done.store(true, SeqCst);
            });
            while !done.load(SeqCst) {
                assert_eq!(map.get(1000), Some(&7));
            }
        });
    }
}
