//! Text for a terminal: wrapped paragraphs, and shell commands that can be pasted as printed.

mod command;
mod shell;
mod wrap;

pub use self::{
    command::{CommandPrinter, ShellCommand},
    shell::{join_shell_arguments, quote_shell_argument},
    wrap::{
        MAX_LINE_WIDTH, WIDE_LINE_WIDTH, escape_control_characters, format_truncated_list, wrap_paragraph,
        wrap_to_width,
    },
};
