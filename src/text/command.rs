//! Builds and formats the shell commands that this program suggests.

use super::{MAX_LINE_WIDTH, quote_shell_argument};

/// A suggested command, with unquoted arguments. A `namespace` is printed as `-n NAMESPACE`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ShellCommand {
    /// This program's `tolerate`.
    Tolerate { namespace: Option<String>, objects: Vec<String>, flags: Vec<String> },
    /// `kubectl patch`. `patch` may span several lines.
    Patch { namespace: Option<String>, kind: String, name: String, patch_type: &'static str, patch: String },
    /// `kubectl delete`.
    Delete { namespace: Option<String>, kind: String, names: Vec<String> },
}

/// Prints commands that run the same programs against the same cluster as the current invocation.
#[derive(Debug, Clone)]
pub struct CommandPrinter {
    /// The arguments before a subcommand, such as `kubectl toleration-propagator`.
    pub program_tokens: Vec<String>,
    /// `kubectl` or `oc`.
    pub kubectl_command: &'static str,
    /// The connection flags of the current invocation, such as `--context=NAME`.
    pub cluster_flags: Vec<String>,
}

impl CommandPrinter {
    /// Formats `command` without a trailing newline.
    pub fn format_single_line(&self, command: &ShellCommand) -> String {
        let mut command = command.clone();
        if let ShellCommand::Patch { patch, .. } = &mut command {
            *patch = patch.lines().map(str::trim).collect();
        }
        self.build_tokens(&command).join(" ")
    }

    /// Formats `command` with backslash continuations at [`MAX_LINE_WIDTH`], and a trailing newline.
    pub fn format_multiline(&self, command: &ShellCommand) -> String {
        let tokens = self.build_tokens(command);
        let mut text = String::new();
        let mut column = 0;
        for (index, token) in tokens.iter().enumerate() {
            let width = token.lines().next().unwrap_or_default().len();
            let continuation_width = if index + 1 < tokens.len() { " \\".len() } else { 0 };
            if index > 0 {
                if column + 1 + width + continuation_width > MAX_LINE_WIDTH {
                    text += " \\\n ";
                    column = 1;
                }
                text.push(' ');
                column += 1;
            }
            text += token;
            column += width;
        }
        text + "\n"
    }

    /// Returns the quoted arguments. A flag and its value are one token, so that no line break separates them.
    fn build_tokens(&self, command: &ShellCommand) -> Vec<String> {
        let mut tokens = Vec::new();
        match command {
            ShellCommand::Tolerate { namespace, objects, flags } => {
                push_arguments(&mut tokens, &self.program_tokens);
                self.push_subcommand(&mut tokens, "tolerate");
                push_namespace(&mut tokens, namespace.as_deref());
                push_arguments(&mut tokens, objects);
                push_arguments(&mut tokens, flags);
            }
            ShellCommand::Patch { namespace, kind, name, patch_type, patch } => {
                tokens.push(self.kubectl_command.to_owned());
                self.push_subcommand(&mut tokens, "patch");
                push_arguments(&mut tokens, &[kind, name]);
                push_namespace(&mut tokens, namespace.as_deref());
                push_arguments(&mut tokens, &[&format!("--type={patch_type}"), "-p", patch]);
            }
            ShellCommand::Delete { namespace, kind, names } => {
                tokens.push(self.kubectl_command.to_owned());
                self.push_subcommand(&mut tokens, "delete");
                push_arguments(&mut tokens, &[kind]);
                push_namespace(&mut tokens, namespace.as_deref());
                push_arguments(&mut tokens, names);
            }
        }
        tokens
    }

    fn push_subcommand(&self, tokens: &mut Vec<String>, subcommand: &str) {
        tokens.push(subcommand.to_owned());
        push_arguments(tokens, &self.cluster_flags);
    }
}

fn push_namespace(tokens: &mut Vec<String>, namespace: Option<&str>) {
    if let Some(namespace) = namespace {
        push_arguments(tokens, &["-n", namespace]);
    }
}

fn push_arguments(tokens: &mut Vec<String>, arguments: &[impl AsRef<str>]) {
    let mut remaining = arguments.iter().map(AsRef::as_ref).peekable();
    while let Some(argument) = remaining.next() {
        let mut token = quote_shell_argument(argument);
        if argument.starts_with('-')
            && !argument.contains('=')
            && let Some(value) = remaining.next_if(|next| !next.starts_with('-'))
        {
            token.push(' ');
            token += &quote_shell_argument(value);
        }
        tokens.push(token);
    }
}
