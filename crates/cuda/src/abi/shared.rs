//! Declares a constant or a struct once, for both Rust and CUDA C++.

use std::fmt::Write;
use std::marker::PhantomData;

use super::ptr::Ptr;

/// A type with the same layout in Rust and in CUDA C++, for which every bit pattern is a value.
pub trait Shared: Copy + Send + 'static {
    fn c_name() -> String;
}

macro_rules! scalars {
    ($($name:ident)*) => {$(
        impl Shared for $name {
            fn c_name() -> String {
                stringify!($name).into()
            }
        }
    )*};
}
scalars!(u8 u16 u32 u64 f32);

impl<T: Shared> Shared for Ptr<T> {
    fn c_name() -> String {
        T::c_name() + "*"
    }
}

impl<T: Shared, const N: usize> Shared for [T; N] {
    fn c_name() -> String {
        format!("Array<{}, {N}>", T::c_name())
    }
}

pub fn declare<T: Shared>(header: &mut String, field: &str, _: PhantomData<T>) {
    write!(header, " {} {field};", T::c_name()).expect("writing to a string");
}

macro_rules! shared {
    (
        $($(#[$const_doc:meta])* const $constant:ident = $value:expr;)*
        ---
        $($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty),* $(,)? })*
    ) => {
        $($(#[$const_doc])* pub const $constant: u32 = $value;)*
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default, PartialEq)]
            pub struct $name { $($(#[$field_doc])* pub $field: $type),* }

            impl Shared for $name {
                fn c_name() -> String {
                    stringify!($name).into()
                }
            }
        )*

        /// Gives the same in C++.
        pub(super) const HEADER: fn() -> String = || {
            let mut header = String::new();
            $(header += &format!("constexpr u32 {} = {};\n", stringify!($constant), $constant);)*
            $(
                header += concat!("struct ", stringify!($name), " {");
                $(declare(&mut header, stringify!($field), PhantomData::<$type>);)*
                header += &format!(" }};\nstatic_assert(sizeof({}) == {});\n", stringify!($name), size_of::<$name>());
            )*
            header
        };
    };
}

pub(super) use shared;
