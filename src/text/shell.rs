//! Quoting for a POSIX shell.

/// Quotes `argument` if a shell would split or expand it. Single quotes keep a JSON patch readable.
pub fn quote_shell_argument(argument: &str) -> String {
    if !argument.is_empty()
        && argument.chars().all(|character| character.is_ascii_alphanumeric() || "-_./:=".contains(character))
    {
        argument.to_owned()
    } else {
        format!("'{}'", argument.replace('\'', r"'\''"))
    }
}

/// Quotes each of `arguments`, and joins them with spaces.
pub fn join_shell_arguments(arguments: &[String]) -> String {
    arguments.iter().map(|argument| quote_shell_argument(argument)).collect::<Vec<_>>().join(" ")
}
