//! Presents a pickle's values to serde.
//!
//! What serde ignores is never visited, so only the types that are read decide how deep the walk
//! goes. A pickle may nest without end, or contain itself, at no cost.

use std::cell::Cell;
use std::iter;

use serde::de::value::{BorrowedBytesDeserializer, Error, MapDeserializer, SeqDeserializer};
use serde::de::{Error as _, IntoDeserializer, Unexpected, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use super::store::{Item, Kind, Store, Tag};

/// A list that is asked for as a newtype of this name comes as a map of one entry. The key is the
/// same for lists of the same objects, so a reader that has seen it can leave the value unread.
pub const SHARED: &str = "shared list";

/// A few bytes can refer to a large value many times. This is far above what real snapshots do.
const MAX_EXPANSION: usize = 2000;
/// What a small file may expand to all the same.
const MIN_BUDGET: usize = 64 << 20;
/// A dict becomes a record that takes memory, where text mostly takes only time.
const DICT_COST: usize = 1000;

#[derive(Clone, Copy)]
pub struct Value<'a> {
    store: &'a Store,
    budget: &'a Cell<usize>,
    item: Item,
}

impl Store {
    pub fn read<T>(&self, read: impl FnOnce(Value) -> T) -> T {
        let budget = Cell::new(MIN_BUDGET.max(self.size() * MAX_EXPANSION));
        read(Value { store: self, budget: &budget, item: self.root.unwrap_or(Item(Tag::None, 0)) })
    }
}

impl<'a> Value<'a> {
    pub fn is_list(self) -> bool {
        matches!(self.object(), Some((Kind::List, _)))
    }

    pub fn has_key(self, name: &str) -> bool {
        let Some((Kind::Dict, packed)) = self.object() else { return false };
        self.items(packed).step_by(2).any(|key| key.object() == Some((Kind::Text, name.as_bytes())))
    }

    fn object(self) -> Option<(Kind, &'a [u8])> {
        let Item(Tag::Object, object) = self.item else { return None };
        Some((self.store.kind(object as usize), self.store.contents(object as usize)))
    }

    /// The object, if this is one, charged to the budget.
    fn open(self) -> Result<Option<(Kind, &'a [u8])>, Error> {
        let Some((kind, contents)) = self.object() else { return Ok(None) };
        let cost = contents.len() + if kind == Kind::Dict { DICT_COST } else { 0 };
        self.budget.set(self.budget.get().checked_sub(cost).ok_or_else(|| {
            Error::custom(format!("shared values may expand to at most {MAX_EXPANSION} x its size"))
        })?);
        Ok(Some((kind, contents)))
    }

    fn items(self, mut packed: &'a [u8]) -> impl Iterator<Item = Self> {
        iter::from_fn(move || Item::unpack(&mut packed).map(|item| Self { item, ..self }))
    }
}

impl<'de> Deserializer<'de> for Value<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match (self.open()?, self.item) {
            (Some((Kind::Text, bytes)), _) => visitor.visit_str(&String::from_utf8_lossy(bytes)),
            (Some((Kind::List, packed)), _) => {
                SeqDeserializer::new(self.items(packed)).deserialize_any(visitor)
            }
            (Some((Kind::Dict, packed)), _) => {
                let mut items = self.items(packed);
                let pairs = iter::from_fn(|| items.next().zip(items.next()));
                visitor.visit_map(MapDeserializer::new(pairs))
            }
            (_, Item(Tag::None, _)) => visitor.visit_unit(),
            (_, Item(Tag::Bool, bits)) => visitor.visit_bool(bits != 0),
            (_, Item(Tag::Unsigned, bits)) => visitor.visit_u64(bits),
            (_, Item(Tag::Negative, bits)) => visitor.visit_i64(bits as i64),
            (_, Item(Tag::Float, bits)) => visitor.visit_f64(f64::from_bits(bits)),
            _ => Err(Error::invalid_type(Unexpected::Other("an integer past 64 bits"), &visitor)),
        }
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.object() {
            Some((Kind::Text, bytes)) => visitor.visit_bytes(bytes),
            // serde would take a number for the position of a field.
            _ => visitor.visit_bytes(b""),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.item.0 == Tag::None { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.open()? {
            Some((Kind::List, packed)) if name == SHARED => {
                let entry = (BorrowedBytesDeserializer::new(packed), self);
                visitor.visit_map(MapDeserializer::new(iter::once(entry)))
            }
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map struct enum
    }
}

impl<'de> IntoDeserializer<'de> for Value<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
