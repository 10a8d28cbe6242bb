//! A table whose keys are never valid twice, so that a stale handle is always noticed.

use std::ops::{Index, IndexMut};

const INDEX_BITS: u32 = 26;

pub struct Slots<T> {
    /// The last key given out for each slot, and its value if still there.
    entries: Vec<(u64, Option<T>)>,
    free: Vec<usize>,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), free: Vec::new() }
    }
}

fn index(key: u64) -> usize {
    (key & ((1 << INDEX_BITS) - 1)) as usize
}

impl<T> Slots<T> {
    /// The key is never 0.
    pub fn insert(&mut self, value: T) -> u64 {
        let slot = self.free.pop().unwrap_or_else(|| {
            if self.entries.len() >> INDEX_BITS != 0 {
                stop!("too many of {} are alive", std::any::type_name::<T>());
            }
            self.entries.push((self.entries.len() as u64, None));
            self.entries.len() - 1
        });
        let key = self.entries[slot].0 + (1 << INDEX_BITS);
        self.entries[slot] = (key, Some(value));
        key
    }

    pub fn get(&self, key: u64) -> Option<&T> {
        self.entries.get(index(key)).filter(|entry| entry.0 == key)?.1.as_ref()
    }

    pub fn get_mut(&mut self, key: u64) -> Option<&mut T> {
        self.entries.get_mut(index(key)).filter(|entry| entry.0 == key)?.1.as_mut()
    }

    pub fn remove(&mut self, key: u64) -> Option<T> {
        self.get(key)?;
        self.free.push(index(key));
        self.entries[index(key)].1.take()
    }

    /// Removes the values that match.
    pub fn extract(&mut self, matches: impl Fn(&T) -> bool) -> Vec<T> {
        let matching = self.entries.iter().filter(|entry| entry.1.as_ref().is_some_and(&matches));
        let keys: Vec<_> = matching.map(|entry| entry.0).collect();
        keys.into_iter().filter_map(|key| self.remove(key)).collect()
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }
}

impl<T> Index<u64> for Slots<T> {
    type Output = T;

    fn index(&self, key: u64) -> &T {
        self.get(key).expect("a checked key")
    }
}

impl<T> IndexMut<u64> for Slots<T> {
    fn index_mut(&mut self, key: u64) -> &mut T {
        self.get_mut(key).expect("a checked key")
    }
}
