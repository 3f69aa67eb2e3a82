//! Declares a C struct's mirror once, and holds it to its size and offsets.

/// What a mirror claims about its C struct, for comparison with the C compiler's view.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The struct's tag in C.
    pub name: &'static str,
    /// Its `sizeof`.
    pub size: usize,
    /// Each field's C designator and `offsetof`.
    pub fields: &'static [(&'static str, usize)],
}

/// What a constant claims about its namesake in C.
#[derive(Clone, Copy, Debug)]
pub struct Constant {
    /// The macro or enumerator in C.
    pub name: &'static str,
    /// Its value.
    pub value: u64,
}

/// Declares structs, and a table `LAYOUTS` that lists them.
///
/// `struct Name = "c_tag", SIZE { field: Type, … }` asserts the size. After a field's type,
/// `= OFFSET` asserts its offset, and `=> "designator"` gives its name in C where that differs.
/// Deriving `IntoBytes` proves that there is no hidden padding. The default value is all zeroes.
macro_rules! layouts {
    ($(
        $(#[$meta:meta])*
        struct $name:ident = $tag:literal, $size:literal {$(
            $(#[$field_meta:meta])*
            $field:ident: $type:ty $(= $offset:literal)? $(=> $designator:literal)?,
        )*}
    )*) => {
        $(
            $(#[$meta])*
            #[doc = concat!("\n\nMirrors `struct ", $tag, "`.")]
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
            #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
            #[allow(missing_docs, reason = "fields are named as in C")]
            #[repr(C)]
            pub struct $name {$(
                $(#[$field_meta])*
                pub $field: $type,
            )*}

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    zerocopy::FromZeros::new_zeroed()
                }
            }

            const _: () = {
                assert!(size_of::<$name>() == $size);
                $($(assert!(core::mem::offset_of!($name, $field) == $offset);)?)*
            };
        )*

        pub(crate) const LAYOUTS: &[$crate::Layout] = &[$($crate::Layout {
            name: $tag,
            size: $size,
            fields: &[$((
                [$($designator,)? stringify!($field)][0],
                core::mem::offset_of!($name, $field),
            )),*],
        }),*];
    };
}

/// Declares modules of like-typed constants, and a table `CONSTANTS` that lists them.
///
/// Each is named as in C less the given prefix, unless `=> "C_NAME"` follows its value.
macro_rules! constants {
    ($(
        $(#[$meta:meta])*
        mod $module:ident: $type:ty = $prefix:literal {
            $($(#[$item_meta:meta])* $name:ident = $value:expr $(=> $c_name:literal)?,)*
        }
    )*) => {
        $(
            $(#[$meta])*
            #[doc = concat!("\n\nIn C, `", $prefix, "*`.")]
            #[allow(missing_docs, reason = "constants are named as in C")]
            pub mod $module {
                $($(#[$item_meta])* pub const $name: $type = $value;)*
            }
        )*

        pub(crate) const CONSTANTS: &[$crate::Constant] = &[$($($crate::Constant {
            name: [$($c_name,)? concat!($prefix, stringify!($name))][0],
            value: $module::$name as u64,
        },)*)*];
    };
}

pub(crate) use {constants, layouts};
