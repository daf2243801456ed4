//! The error type for invalid user input.

use std::fmt::Display;

/// An invalid argument or file. The message states the problem, its location and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub String);

impl InputError {
    pub fn new(cause: impl Display) -> Self {
        Self(cause.to_string())
    }

    pub fn from_location(location: impl Display, cause: impl Display) -> Self {
        Self(format!("{location}: {cause}"))
    }
}

/// Prefixes an error message with a location, such as a file name or a field path.
pub trait ErrorLocation<T> {
    fn with_location(self, location: impl Display) -> Result<T, InputError>;
}

impl<T, E: Display> ErrorLocation<T> for Result<T, E> {
    fn with_location(self, location: impl Display) -> Result<T, InputError> {
        self.map_err(|cause| InputError::from_location(location, cause))
    }
}

/// Returns early with an [`InputError`] that has the formatted message.
macro_rules! reject {
    ($($message:tt)*) => {
        return Err($crate::error::InputError(format!($($message)*)).into())
    };
}
pub(crate) use reject;
