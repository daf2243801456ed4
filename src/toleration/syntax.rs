//! Parses and formats tolerations in the taint syntax of `kubectl taint`.

use std::{fmt, str::FromStr};

use serde_json::Map;

use super::{SECONDS_KEY, Toleration};
use crate::error::{InputError, reject};

const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

impl FromStr for Toleration {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let (key_value, effect) =
            text.split_once(':').map_or((text, None), |(key_value, effect)| (key_value, Some(effect)));
        let (key, value) = key_value.split_once('=').map_or((key_value, None), |(key, value)| (key, Some(value)));
        if let Some(effect) = effect.filter(|effect| !EFFECTS.contains(effect)) {
            reject!("{effect:?} is not an effect; use one of {}", EFFECTS.join(", "));
        }
        // Only the `:Effect` form may omit the key. An empty argument would unintentionally tolerate every taint.
        if !(key_value.is_empty() && effect.is_some()) {
            check_key(key)?;
        }
        if let Some(value) = value.filter(|value| !value.is_empty() && !is_valid_name(value)) {
            reject!("{value:?} is not a taint value: {NAME_SYNTAX_HINT}");
        }
        Ok(Self::from_parts(key, value, effect.unwrap_or_default()))
    }
}

impl Toleration {
    /// Formats the toleration as a command-line argument, without `tolerationSeconds`. Returns `None` if the syntax
    /// cannot express the toleration.
    pub fn to_argument(&self) -> Option<String> {
        let mut unlimited = self.clone();
        unlimited.0.remove(SECONDS_KEY);
        let text = unlimited.to_string();
        (text.parse::<Self>().ok()? == unlimited).then_some(text)
    }

    /// If `value` is `None`, the operator is `Exists`, which tolerates any value.
    pub(super) fn from_parts(key: &str, value: Option<&str>, effect: &str) -> Self {
        let operator = if value.is_some() { "Equal" } else { "Exists" };
        let fields = [("key", key), ("operator", operator), ("value", value.unwrap_or_default()), ("effect", effect)];
        let non_empty_fields = fields.into_iter().filter(|(_, text)| !text.is_empty());
        Self(non_empty_fields.map(|(name, text)| (name.to_owned(), text.into())).collect::<Map<_, _>>())
    }
}

impl fmt::Display for Toleration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.get_field_text("key");
        let value = self.get_field_text("value");
        let effect = self.get_field_text("effect");
        match self.get_field_text("operator") {
            "" => write!(f, "{key}={value}")?,
            "Exists" if key.is_empty() && effect.is_empty() => f.write_str("(every taint)")?,
            "Exists" => f.write_str(key)?,
            operator => write!(f, "{key} {operator} {value}")?,
        }
        if !effect.is_empty() {
            write!(f, ":{effect}")?;
        }
        self.get_field(SECONDS_KEY).map_or(Ok(()), |seconds| write!(f, " for {seconds}s"))
    }
}

const NAME_SYNTAX_HINT: &str = "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

fn is_valid_name(text: &str) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|character| is_alphanumeric(character) || "-_.".contains(character))
}

pub(super) fn check_key(key: &str) -> Result<(), InputError> {
    let is_dns_label = |label: &str| {
        is_valid_name(label) && !label.contains(|character: char| character == '_' || character.is_ascii_uppercase())
    };
    let is_valid = match key.split_once('/') {
        Some((domain, name)) => domain.len() <= 253 && domain.split('.').all(is_dns_label) && is_valid_name(name),
        None => is_valid_name(key),
    };
    if !is_valid {
        reject!("{key:?} is not a taint key: an optional lower-case domain and '/', then {NAME_SYNTAX_HINT}");
    }
    Ok(())
}
