//! The terms in which `grammar` describes a policy: objects, their fields, and lists of words.

// The filter needs only the names.
#![cfg_attr(not(feature = "inspect"), allow(dead_code))]

pub struct Field {
    pub name: &'static str,
    pub is_required: bool,
    #[cfg(feature = "inspect")]
    pub shape: Shape,
    #[cfg(feature = "inspect")]
    pub about: &'static str,
}

#[derive(Clone, Copy)]
pub enum Shape {
    Text,
    Flag,
    /// A limit, burst or cost.
    Amount,
    Integer(u64, u64),
    Share,
    Duration,
    /// From UTC.
    Offset,
    Size,
    Source,
    Status,
    Word(&'static [&'static str]),
    /// A list, or a single item.
    List(&'static Shape),
    /// An object whose names are the user's own.
    Map(&'static Shape),
    /// With its name in the schema.
    Object(&'static str, &'static [Field]),
    Either(&'static Shape, &'static Shape),
}

#[cfg_attr(not(feature = "inspect"), allow(unused_variables))]
pub const fn optional(name: &'static str, shape: Shape, about: &'static str) -> Field {
    Field {
        name,
        is_required: false,
        #[cfg(feature = "inspect")]
        shape,
        #[cfg(feature = "inspect")]
        about,
    }
}

pub const fn required(name: &'static str, shape: Shape, about: &'static str) -> Field {
    Field { is_required: true, ..optional(name, shape, about) }
}

/// The words that a field accepts, and what each of them means.
pub struct Words<T: 'static> {
    pub names: &'static [&'static str],
    pub values: &'static [T],
}

macro_rules! words {
    ($($name:literal => $value:expr),+ $(,)?) => {
        $crate::policy::load::field::Words { names: &[$($name),+], values: &[$($value),+] }
    };
}

/// Declares a JSON object as a struct that has an optional [`Node`](super::node::Node) for each
/// field. A field's JSON name is its Rust name, unless `as "name"` gives another.
macro_rules! object {
    ($object:ident {
        $($presence:ident $field:ident $(as $name:literal)?: $shape:expr, $about:literal;)+
    }) => {
        pub struct $object<'a> {
            $(pub $field: Option<Node<'a>>),+
        }

        impl<'a> $object<'a> {
            pub const FIELDS: &'static [Field] =
                &[$($presence([$($name,)? stringify!($field)][0], $shape, $about)),+];

            /// Reports unknown fields, and required ones that are missing.
            pub fn read(node: &'a Node<'a>) -> Self {
                let [$($field),+] = node.fields(Self::FIELDS);
                Self { $($field),+ }
            }
        }
    };
}

pub(super) use {object, words};
