//! Explains what drivers and NICs write in their rings. No device is needed.

pub(crate) mod bnxt;
mod causes;
mod hex;
mod log;
pub(crate) mod mlx5;
mod reader;
mod series;
mod source;

use std::fmt;

use bellpull_base::error;
pub use reader::{Found, find};
use zerocopy::FromBytes;

use crate::Result;
pub use crate::format::Format;
use crate::verbs::Status;

impl Format {
    /// Explains the entry with which `bytes` start. It fails only if they end before it does.
    pub fn decode(self, bytes: &[u8]) -> Result<Entry> {
        let (summary, fields, causes) = Default::default();
        let mut entry = Entry { format: self, summary, status: None, fields, causes, len: 0 };
        let explain = match self {
            Self::Mlx5Cqe => mlx5::completion,
            Self::Mlx5Wqe | Self::Mlx5Datagram => mlx5::send,
            Self::Mlx5Receive => mlx5::receive,
            Self::BnxtCqe => bnxt::completion,
            Self::BnxtWqe => bnxt::request,
        };
        explain(&mut entry, bytes).map(|()| entry)
    }
}

/// An entry, explained. `{}` prints it on one line, and `{:#}` as a table with the likely causes.
///
/// The texts are for people, and may be worded differently in another release.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// What it was read as.
    pub format: Format,
    /// What it says, in a few words.
    pub summary: String,
    /// How the request ended, if this is a completion.
    pub status: Option<Status>,
    /// The fields that mean something in such an entry. NICs leave rubbish in the others.
    pub fields: Vec<Field>,
    /// What usually lies behind its error.
    pub causes: Vec<&'static str>,
    /// The bytes that it takes, without padding.
    pub len: usize,
}

/// One field of an [`Entry`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Field {
    /// Its name, after the vendor's headers. Those of a list's segments repeat.
    pub name: &'static str,
    /// Its value, in host order.
    pub value: u64,
    /// What the value stands for. Empty if it speaks for itself.
    pub meaning: String,
}

impl Entry {
    /// The value of the first field called `name`.
    pub fn value(&self, name: &str) -> Option<u64> {
        self.fields.iter().find(|field| field.name == name).map(|field| field.value)
    }

    fn number(&mut self, name: &'static str, value: impl Into<u64>) {
        self.field(name, value, "");
    }

    fn field(&mut self, name: &'static str, value: impl Into<u64>, meaning: impl Into<String>) {
        self.fields.push(Field { name, value: value.into(), meaning: meaning.into() });
    }

    fn size(&mut self, name: &'static str, bytes: u32) {
        self.field(name, bytes, format!("{bytes} bytes"));
    }

    fn flags<T: Into<u64> + Copy>(&mut self, name: &'static str, value: T, bits: &[(T, &str)]) {
        let set = bits.iter().filter(|&&(bit, _)| value.into() & bit.into() != 0);
        self.field(name, value, set.map(|&(_, name)| name).collect::<Vec<_>>().join(", "));
    }

    fn inline(&mut self, data: &[u8]) {
        const SHOWN: usize = 16;
        let shown: String = data.iter().take(SHOWN).map(|byte| format!(" {byte:02x}")).collect();
        let more = if data.len() > SHOWN { " ..." } else { "" };
        self.field("inline", data.len() as u64, format!("{} bytes:{shown}{more}", data.len()));
    }

    /// Notes that the entry is `len` long, and returns that much of `bytes`.
    fn claim<'a>(&mut self, bytes: &'a [u8], len: usize) -> Result<&'a [u8]> {
        self.len = len;
        bytes.get(..len).ok_or_else(|| {
            let (format, has) = (self.format, bytes.len());
            let missing = len - has;
            error!(Malformed, "the {format} has {has} of its {len} bytes; {missing} are missing")
        })
    }

    /// Claims a header, and reads it.
    fn header<T: FromBytes>(&mut self, bytes: &[u8]) -> Result<T> {
        self.claim(bytes, size_of::<T>()).map(view)
    }
}

/// The `T` with which `bytes` start, or zeroes if they are too few.
fn view<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(bytes).map_or_else(|_| T::new_zeroed(), |(value, _)| value)
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.format, self.summary)?;
        if !f.alternate() {
            f.write_str(":")?;
            return self.fields.iter().try_for_each(|it| write!(f, " {}={:#x}", it.name, it.value));
        }
        for Field { name, value, meaning } in &self.fields {
            write!(f, "\n  {}", format!("{name:<16} {value:<#18x} {meaning}").trim_end())?;
        }
        if !self.causes.is_empty() {
            f.write_str("\n  Likely causes:")?;
        }
        self.causes.iter().try_for_each(|cause| write!(f, "\n  - {cause}"))
    }
}
