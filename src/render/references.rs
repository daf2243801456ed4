//! Parses `${NAME}` and `$NAME` references in text.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VariableReference<'a> {
    pub name: &'a str,
    /// The reference as written, including both dollar signs if it is escaped.
    pub source_text: &'a str,
    /// Whether the reference starts with `$$`.
    pub is_escaped: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TextSegment<'a> {
    Text(&'a str),
    Reference(VariableReference<'a>),
}

impl<'a> TextSegment<'a> {
    pub fn get_source_text(self) -> &'a str {
        match self {
            Self::Text(text) => text,
            Self::Reference(reference) => reference.source_text,
        }
    }
}

/// Splits `text` into literal text and references. Concatenating the source text of the segments reproduces `text`.
pub fn split_segments(text: &str) -> Vec<TextSegment<'_>> {
    let mut segments = Vec::new();
    let mut literal_start = 0;
    let mut cursor = 0;
    while let Some(offset) = text[cursor..].find('$') {
        let start = cursor + offset;
        let is_escaped = text[start + 1..].starts_with('$');
        cursor = start + 1 + usize::from(is_escaped);
        if let Some((name, length)) = parse_reference_name(&text[cursor..]) {
            cursor += length;
            if literal_start < start {
                segments.push(TextSegment::Text(&text[literal_start..start]));
            }
            let source_text = &text[start..cursor];
            segments.push(TextSegment::Reference(VariableReference { name, source_text, is_escaped }));
            literal_start = cursor;
        }
    }
    if literal_start < text.len() {
        segments.push(TextSegment::Text(&text[literal_start..]));
    }
    segments
}

/// Iterates over the variable names of the unescaped references in `text`.
pub fn iter_variable_names(text: &str) -> impl Iterator<Item = &str> {
    split_segments(text).into_iter().filter_map(|segment| match segment {
        TextSegment::Reference(VariableReference { name, is_escaped: false, .. }) => Some(name),
        _ => None,
    })
}

pub fn is_variable_name(text: &str) -> bool {
    parse_leading_name(text) == Some(text)
}

/// Returns the variable name and its length including braces. The shell syntax `${NAME:-default}` is not a reference.
fn parse_reference_name(text: &str) -> Option<(&str, usize)> {
    match text.strip_prefix('{') {
        Some(inner) => parse_leading_name(inner)
            .filter(|name| inner[name.len()..].starts_with('}'))
            .map(|name| (name, name.len() + 2)),
        None => parse_leading_name(text).map(|name| (name, name.len())),
    }
}

fn parse_leading_name(text: &str) -> Option<&str> {
    let name = text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_').next()?;
    name.starts_with(|character: char| !character.is_ascii_digit()).then_some(name)
}
