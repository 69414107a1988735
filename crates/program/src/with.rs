//! Struct update syntax for the structs that other crates may not write it for.

/// `with!(Type { field, other: value, ..base })` means what its argument would, were `Type` not `#[non_exhaustive]`.
#[macro_export]
macro_rules! with {
    (@ $field:ident) => { $field };
    (@ $field:ident $value:expr) => { $value };
    ($type:ident { $($field:ident $(: $value:expr)?,)+ ..$base:expr }) => {{
        let (values, mut all): (_, $type) = (($($crate::with!(@ $field $($value)?),)+), $base);
        ($(all.$field,)+) = values;
        all
    }};
}
