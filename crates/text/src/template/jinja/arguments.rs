//! Reads a call's arguments as Python does: each may come by position or by name.

use minijinja::value::{ArgType, Kwargs, Rest, ValueOrKwargs, from_args};
use minijinja::{Error, ErrorKind, State, Value};

/// What a filter gets after its value.
pub type Arguments = Rest<ValueOrKwargs>;

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// The argument for each of the `names`. One that is left out is undefined.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(arguments)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = [const { Value::UNDEFINED }; N];
    for (index, name) in names.into_iter().enumerate() {
        if let Some(value) = positional.get(index) {
            bound[index] = value.clone();
        } else if named.has(name) {
            bound[index] = named.get(name)?;
        }
    }
    named.assert_all_used()?;
    Ok(bound)
}

/// A bound argument as a `T`, unless it was left out or is `None`.
pub fn optional<'a, T: ArgType<'a, Output = T>>(argument: &'a Value) -> Result<Option<T>, Error> {
    Option::<T>::from_value(Some(argument))
}

/// One of MiniJinja's filters, with Jinja's parameters. It takes the first `positional` of them by position alone, and
/// the others by name alone.
pub fn with_parameters<const N: usize>(
    filter: Value,
    names: [&'static str; N],
    positional: usize,
) -> impl Fn(&mut State, &Value, Arguments) -> Result<Value, Error> + Send + Sync {
    move |state, value, arguments| {
        let bound = bind(&arguments.into_values(), names)?;
        let mut passed = [std::slice::from_ref(value), &bound[..positional]].concat();
        let named = names.into_iter().zip(bound).skip(positional).filter(|(_, argument)| !argument.is_undefined());
        if positional < N {
            passed.push(Kwargs::from_iter(named).into());
        }
        filter.call(state, &passed)
    }
}
