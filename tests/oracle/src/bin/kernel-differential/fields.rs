//! A request or a response as a list of fields, some of which hold each side's own names.

use std::collections::HashMap;
use std::fmt;

/// A value that each side has its own of. A reply defines it, and later commands use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    // The handles of the fixture. Its queue pair keeps the domain and both queues busy.
    Pd,
    Mr,
    Cq,
    Srq,
    Qp,
    Ah,
    /// The handle of an object that has been destroyed.
    Stale,
    /// The handle of the object that is made for one command to act on.
    Subject,
    /// The handle that the command under test creates.
    New,

    // File descriptors.
    Channel,
    Events,
    NewFile,

    // The device's numbers for objects.
    Uar,
    Cqn,
    Srqn,
    /// That of a new object.
    Number,
    /// One that nothing else refers to, such as a GUID.
    Other,

    // Offsets for `mmap`.
    Doorbells,
    Offset,

    /// The port's IPv4 address, as a GID.
    Address,
    /// The index of that address for RoCE v2.
    Gid,
    /// Its index for RoCE v1.
    GidV1,

    // Limits.
    Gids,
    Vectors,
    MaxCqe,
    MaxQpWr,
    MaxSge,
    MaxReads,
    MaxSrqWr,
    MaxSrqSge,

    // Addresses in `memory`.
    Record,
    Rings,
    End,
    ReadOnly,
}

pub type Names = HashMap<Name, u128>;

/// A number, or a name and a number to add to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value {
    pub name: Option<Name>,
    pub number: u128,
}

impl Name {
    pub fn plus(self, number: i64) -> Value {
        Value { name: Some(self), number: number as u128 }
    }
}

impl From<Name> for Value {
    fn from(name: Name) -> Self {
        name.plus(0)
    }
}

macro_rules! from_numbers {
    ($($type:ty),*) => {$(
        impl From<$type> for Value {
            fn from(number: $type) -> Self {
                Self { name: None, number: number as u128 }
            }
        }
    )*};
}
from_numbers!(u8, u16, u32, u64, u128, i32);

impl Value {
    pub fn among(self, names: &Names) -> u128 {
        /// Stands for a name that is not defined. No object or file has this number.
        const UNDEFINED: u128 = 999;
        let base = self.name.map_or(0, |name| names.get(&name).copied().unwrap_or(UNDEFINED));
        base.wrapping_add(self.number)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.name, self.number) {
            (None, number) => write!(f, "{number:#x}"),
            (Some(name), 0) => write!(f, "{name:?}"),
            (Some(name), number) => write!(f, "{name:?}{:+}", number as i128),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Field {
    /// As in C. That of driver data starts with `udata.`.
    pub name: String,
    /// In bytes.
    pub width: usize,
    /// In a response, only the name counts: it is the one that the field defines.
    pub value: Value,
    /// Whether other values are tried.
    pub varies: bool,
}

/// A struct's fields, in order and with no gaps.
#[derive(Clone, Debug, Default)]
pub struct Fields(pub Vec<Field>);

impl Fields {
    /// Zeroes of these widths.
    pub fn new(fields: &[(&str, usize)]) -> Self {
        let field = |&(name, width): &(&str, usize)| Field {
            name: name.into(),
            width,
            value: Value::default(),
            varies: true,
        };
        Self(fields.iter().map(field).collect())
    }

    /// The C struct with this tag, as hw-specs has it. A struct within it is spread out.
    pub fn of(tag: &str) -> Self {
        let layout = bellpull_hw_specs::layouts().find(|it| it.name == tag).expect(tag);
        let ends = layout.fields.iter().skip(1).map(|it| it.1).chain([layout.size]);
        let parts = layout.fields.iter().zip(ends).map(|(&(name, start), end)| match name {
            "dest" | "alt_dest" => Self::of("ib_uverbs_qp_dest").within(name),
            "base" | "legacy_resp" => Self::of(&tag.replace("_ex", "")),
            _ => Self::new(&[(name, end - start)]),
        });
        Self(parts.flat_map(|part| part.0).collect())
    }

    pub fn within(mut self, outer: &str) -> Self {
        self.0.iter_mut().for_each(|field| field.name = format!("{outer}.{}", field.name));
        self
    }

    pub fn set(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.0.iter_mut().find(|field| field.name == name).expect(name).value = value.into();
        self
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(|field| field.width).sum()
    }

    pub fn bytes(&self, names: &Names) -> Vec<u8> {
        let bytes =
            |field: &Field| field.value.among(names).to_le_bytes().into_iter().take(field.width);
        self.0.iter().flat_map(bytes).collect()
    }
}

#[cfg(test)]
mod tests {
    use bellpull_hw_specs::uverbs::{ExModifyQp, ModifyQp, QpDest};
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn nested_fields_and_names_land_where_c_has_them() {
        let fields = Fields::of("ib_uverbs_ex_modify_qp")
            .set("dest.sgid_index", Name::Gid.plus(-1))
            .set("qp_handle", Name::Qp)
            .set("rate_limit", -1);
        let dest = QpDest { sgid_index: 2, ..Default::default() };
        let base = ModifyQp { dest, qp_handle: 7, ..Default::default() };
        let expected = ExModifyQp { base, rate_limit: u32::MAX, reserved: 0 };
        assert_eq!(fields.bytes(&[(Name::Gid, 3), (Name::Qp, 7)].into()), expected.as_bytes());
    }
}
