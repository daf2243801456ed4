//! Wraps and truncates text to the terminal width.

use std::borrow::Borrow;

pub const MAX_LINE_WIDTH: usize = 80;
/// The width of the cluster-wide overview.
pub const WIDE_LINE_WIDTH: usize = 120;

/// Wraps `text` at spaces only, so that object names can be copied. Replaces control characters, because `text`
/// may quote a message from the cluster.
pub fn wrap_paragraph(text: &str, first_indent: &str, indent: &str) -> String {
    wrap_to_width(text, MAX_LINE_WIDTH, first_indent, indent)
}

/// Like [`wrap_paragraph`], for lines of `width` columns.
pub fn wrap_to_width(text: &str, width: usize, first_indent: &str, indent: &str) -> String {
    let options = textwrap::Options::new(width)
        .initial_indent(first_indent)
        .subsequent_indent(indent)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&text.replace(char::is_control, " "), options) + "\n"
}

/// Joins as many `names` as fit in `width`, at least one, and appends the count of omitted names.
pub fn format_truncated_list(names: &[impl Borrow<str>], width: usize) -> String {
    let format_prefix = |shown_count: usize| match names.len() - shown_count {
        0 => names.join(", "),
        omitted_count => format!("{} and {omitted_count} more", names[..shown_count].join(", ")),
    };
    (2..=names.len().min(width))
        .map(format_prefix)
        .rfind(|text| text.len() <= width)
        .unwrap_or_else(|| format_prefix(names.len().min(1)))
}

/// Replaces each control character other than a newline with `\uXXXX`, so that `text` cannot control a terminal. In
/// JSON text, the replacement is equivalent.
pub fn escape_control_characters(text: String) -> String {
    let needs_escape = |character: char| character.is_control() && character != '\n';
    if !text.contains(needs_escape) {
        return text;
    }
    let mut escaped = String::new();
    for character in text.chars() {
        if needs_escape(character) {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}
