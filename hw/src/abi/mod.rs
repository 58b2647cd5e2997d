//! The part of the C interface that is used, under its C names.
//!
//! Each declaration also yields [`Fact`]s, which a test has a C compiler check against the installed headers.

#![allow(
    missing_docs,
    non_camel_case_types,
    reason = "the manual pages of rdma-core describe them"
)]

/// Something that must be true of the C headers.
#[derive(Clone, Copy, Debug)]
pub enum Fact {
    /// A structure's size, unless only its start is declared here.
    Size(&'static str, Option<usize>),
    /// A structure, and a member's name, offset and size. Names that start with `_` are padding.
    Member(&'static str, &'static str, usize, usize),
    /// A constant.
    Value(&'static str, u64),
    /// An expression, and the type of the function that it points to.
    Function(&'static str, &'static str),
}

/// Every fact.
pub fn facts() -> impl Iterator<Item = Fact> {
    let layouts = [verbs::LAYOUTS, verbs::OPERANDS, mlx5::LAYOUTS, entries::LAYOUTS, cm::LAYOUTS];
    let values = [verbs::VALUES, mlx5::VALUES, cm::VALUES];
    let functions = [Verbs::FACTS, Direct::FACTS, Manager::FACTS];
    layouts.into_iter().chain(values).chain(functions).flatten().copied()
}

/// `..` marks a structure of which only the start is declared, `=` gives a member's path in C, and `as`
/// the C type of the function that it points to.
#[doc(hidden)]
#[macro_export]
macro_rules! layouts {
    (@size $name:ident) => { Some(size_of::<$name>()) };
    (@size $name:ident $rest:tt) => { None };
    ($($(#[$attribute:meta])* $name:ident $([$rest:tt])? { $($field:ident $(= $path:literal $(as $in_c:literal)?)?: $type:ty),* $(,)? })*) => {
        $(
            $(#[$attribute])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                #[inline(always)]
                fn default() -> Self {
                    // SAFETY: its members are numbers, raw pointers and optional functions.
                    unsafe { core::mem::zeroed() }
                }
            }
        )*
        pub(super) const LAYOUTS: &[$crate::abi::Fact] = &[$(
            $crate::abi::Fact::Size(stringify!($name), $crate::layouts!(@size $name $($rest)?)),
            $($crate::abi::Fact::Member(
                stringify!($name),
                [$($path,)? stringify!($field)][0],
                memoffset::offset_of!($name, $field),
                size_of::<$type>(),
            ),)*
            $($($($crate::abi::Fact::Function(concat!("((struct ", stringify!($name), " *)0)->", $path), $in_c),)?)?)*
        )*];
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! values {
    ($($type:ty: $($name:ident = $value:expr),*;)*) => {
        $($(pub const $name: $type = $value;)*)*
        pub(super) const VALUES: &[$crate::abi::Fact] = &[$($($crate::abi::Fact::Value(stringify!($name), $name as u64),)*)*];
    };
}

macro_rules! functions {
    ($table:ident: $($name:ident($($argument:ty),*) $(-> $result:ty)? = $in_c:literal;)*) => {
        pub struct $table { $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?),* }

        impl $table {
            pub(super) const FACTS: &[super::Fact] = &[$(super::Fact::Function(concat!("&", stringify!($name)), $in_c)),*];

            /// Fails with the name of a function that is missing.
            ///
            /// # Safety
            /// `find` must return null, or the function of that name, which ends in a zero byte.
            pub unsafe fn find(find: &dyn Fn(&str) -> *mut c_void) -> Result<Self, &'static str> {
                Ok($table { $($name: {
                    type Found = Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>;
                    // SAFETY: the caller's contract.
                    unsafe { core::mem::transmute::<*mut c_void, Found>(find(concat!(stringify!($name), "\0"))) }
                        .ok_or(stringify!($name))?
                }),* })
            }
        }
    };
}

mod cm;
mod entries;
mod mlx5;
mod verbs;

pub use cm::*;
pub use entries::*;
pub use mlx5::*;
pub use verbs::*;
