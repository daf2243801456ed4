//! The arguments that a sidecar container passes to `run`.

use serde_json::Value;

use super::api_types::{ContainerCommand, deserialize_or_default};
use crate::error::{ErrorLocation, InputError};

/// The tokens of `command` and `args`, without the program and the `run` subcommand, before the kubelet expands them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SidecarArguments(Vec<String>);

impl SidecarArguments {
    /// `tokens` must not include the program name.
    pub fn new(mut tokens: Vec<String>) -> Self {
        if let Some(index) = find_run_subcommand(&tokens) {
            tokens.remove(index);
        }
        Self(tokens)
    }

    /// A null `container` has no arguments.
    pub fn from_container(container: &Value) -> Result<Self, InputError> {
        let ContainerCommand { command, args } =
            deserialize_or_default(container).with_location("the sidecar's command and args")?;
        Ok(Self::new(command.into_iter().flatten().skip(1).chain(args.into_iter().flatten()).collect()))
    }

    pub fn as_tokens(&self) -> &[String] {
        &self.0
    }

    /// Iterates over the tokens after the kubelet's `$$` unescaping. A `$(NAME)` reference is not resolved.
    pub fn iter_expanded_tokens(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|token| token.replace("$$", "$"))
    }

    /// Appends `--NAME=VALUE`, so that the process receives `value` unchanged.
    pub fn add_flag(&mut self, name: &str, value: impl std::fmt::Display) {
        self.0.push(escape_dollar_signs(&format!("--{name}={value}")));
    }

    /// Returns the value of the last `--NAME=VALUE` or `--NAME VALUE`. Unlike the full parser, this method accepts the
    /// flags of a later release, which a sidecar reads from its Deployment during an upgrade.
    pub fn get_last_value(&self, name: &str) -> Option<String> {
        let flag = format!("--{name}");
        let mut tokens = self.iter_expanded_tokens();
        let mut last_value = None;
        while let Some(token) = tokens.next() {
            if token == flag {
                last_value = tokens.next();
            } else if let Some(value) = token.strip_prefix(&flag).and_then(|rest| rest.strip_prefix('=')) {
                last_value = Some(value.to_owned());
            }
        }
        last_value
    }
}

/// The kubelet expands `$(NAME)` in arguments and env values, and replaces `$$` with `$`.
pub fn escape_dollar_signs(text: &str) -> String {
    text.replace('$', "$$")
}

/// Global flags can precede the subcommand, and each of them takes a value.
fn find_run_subcommand(tokens: &[String]) -> Option<usize> {
    let mut expects_value = false;
    for (index, token) in tokens.iter().enumerate() {
        if token.starts_with('-') {
            expects_value = !token.contains('=') && (token.starts_with("--") || token.len() == 2);
        } else if expects_value {
            expects_value = false;
        } else {
            return (token == "run").then_some(index);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn flags_are_read_from_command_and_args() {
        for container in [
            json!({"args": ["run", "--record=a", "--record", "run"]}),
            json!({"command": ["/program", "run", "--record", "run"]}),
            json!({"command": ["/program", "-n", "run"], "args": ["run", "--record=run", "--record-next=b"]}),
            json!({"args": ["--prune", "--record", "run"]}),
        ] {
            let arguments = SidecarArguments::from_container(&container).unwrap();
            assert_eq!(arguments.get_last_value("record").as_deref(), Some("run"), "{container}");
        }
    }
}
