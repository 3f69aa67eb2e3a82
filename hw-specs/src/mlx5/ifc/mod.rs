//! What a ConnectX's firmware and its kernel driver say to each other, from Linux's `mlx5_ifc.h`.
//!
//! That header declares each struct as a row of big-endian bit fields. Here a struct is a module,
//! with a [`Field`] for each member that Bellpull uses.

mod capabilities;
mod codes;
mod commands;
mod contexts;
mod device;
mod field;

pub use capabilities::*;
pub use codes::*;
pub use commands::*;
pub use contexts::*;
pub use device::*;
pub use field::Field;

/// Declares a module for each `mod name = "C tag", BYTES { FIELD @ first bit: width, … }`.
macro_rules! structs {
    ($(
        $(#[$meta:meta])*
        mod $module:ident = $tag:literal, $size:literal {
            $($(#[$field_meta:meta])* $field:ident @ $at:literal: $width:literal,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[doc = concat!("\n\nMirrors `struct ", $tag, "`.")]
        #[allow(missing_docs, reason = "fields are named as in C")]
        pub mod $module {
            use $crate::mlx5::ifc::Field;

            /// Its size in bytes, without any list that follows it.
            pub const SIZE: usize = $size;
            $($(#[$field_meta])* pub const $field: Field = Field::new($at, $width);)*

            const _: () = { $(assert!($field.bytes().end <= SIZE);)* };
        }
    )*};
}
use structs;
