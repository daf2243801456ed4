//! Parses YAML and JSON text into JSON values, with the same semantics as kubectl.

use std::{cell::Cell, fmt};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

use crate::error::{InputError, reject};

const MAX_DEPTH: usize = 128;
const MAX_PARSED_MIB: usize = 400;

/// A parsed document, and the number of its first line.
pub struct Document<T = Value> {
    pub line: u64,
    pub value: T,
}

/// The remaining memory budget for parsed values. The limit on input bytes is insufficient, because YAML aliases and
/// text such as `[1,1,1]` use far more memory after parsing.
#[derive(Debug, Clone, Copy)]
pub struct ParseLimits {
    remaining_bytes: usize,
    allows_duplicate_keys: bool,
}

impl Default for ParseLimits {
    /// The budget fits 10,000 objects of the size of a typical CSI DaemonSet.
    fn default() -> Self {
        Self { remaining_bytes: MAX_PARSED_MIB << 20, allows_duplicate_keys: false }
    }
}

impl ParseLimits {
    /// Helm uses the last of two duplicate keys, and some working charts depend on that behaviour.
    pub fn with_duplicate_keys_allowed() -> Self {
        Self { allows_duplicate_keys: true, ..Self::default() }
    }
}

thread_local! {
    /// The limits of the current parse. Thread-local, because `Deserialize` has no context parameter.
    static CURRENT_LIMITS: Cell<ParseLimits> = const { Cell::new(ParseLimits { remaining_bytes: 0, allows_duplicate_keys: false }) };
}

/// Parses the documents in `text`, and skips empty documents.
pub fn parse_documents(text: &str, limits: &mut ParseLimits) -> Result<Vec<Document>, InputError> {
    parse_documents_as(text, limits)
}

/// Converts each document to `T` before parsing the next document.
pub fn parse_documents_as<T: From<Value>>(
    text: &str,
    limits: &mut ParseLimits,
) -> Result<Vec<Document<T>>, InputError> {
    // As in kubectl, text that starts with `{` is parsed as a JSON stream, with YAML flow style as the fallback.
    let json_error = if text.trim_start().starts_with('{') {
        match parse_with_limits(limits, || parse_json_documents(text)) {
            Ok(documents) => return Ok(documents),
            Err(error) if error.is_data() => reject!("{error}"),
            Err(error) => Some(error),
        }
    } else {
        None
    };
    parse_with_limits(limits, || parse_yaml_documents(text)).map_err(|yaml_error| match json_error {
        Some(error) if error.to_string().starts_with("recursion limit") => build_depth_error(),
        Some(error) => InputError::new(error),
        None => match text.lines().position(|line| line.contains('\u{a0}')) {
            // U+00A0 is invisible, and is common in text pasted from a web page.
            Some(index) => {
                InputError(format!("{}; line {} has a no-break space", convert_yaml_error(&yaml_error), index + 1))
            }
            None => convert_yaml_error(&yaml_error),
        },
    })
}

/// Returns the only document in `text`, or null if `text` has no document.
pub fn parse_single_document(text: &str) -> Result<Value, InputError> {
    let mut documents = parse_documents(text, &mut ParseLimits::default())?.into_iter();
    match (documents.next(), documents.next()) {
        (_, Some(second)) => reject!("line {}: expected one document, but found a second", second.line),
        (first, None) => Ok(first.map_or(Value::Null, |document| document.value)),
    }
}

fn parse_with_limits<T, E>(limits: &mut ParseLimits, parse: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    CURRENT_LIMITS.set(*limits);
    let parsed = parse()?;
    *limits = CURRENT_LIMITS.get();
    Ok(parsed)
}

fn parse_json_documents<T: From<Value>>(text: &str) -> Result<Vec<Document<T>>, serde_json::Error> {
    let count_newlines = |text: &str| text.matches('\n').count() as u64;
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<YamlNode>();
    let mut documents = Vec::new();
    let mut line = 1;
    let mut start = 0;
    while let Some(node) = stream.next() {
        let YamlNode(value) = node?;
        let document_text = &text[start..stream.byte_offset()];
        line += count_newlines(document_text);
        documents.push(Document { line: line - count_newlines(document_text.trim_start()), value: value.into() });
        start = stream.byte_offset();
    }
    Ok(documents)
}

fn parse_yaml_documents<T: From<Value>>(text: &str) -> Result<Vec<Document<T>>, serde_saphyr::Error> {
    let options = serde_saphyr::options! {
        // Otherwise the file mode 0400 is read as the decimal 400.
        legacy_octal_numbers: true,
        duplicate_keys: if CURRENT_LIMITS.get().allows_duplicate_keys { DuplicateKeyPolicy::LastWins } else { DuplicateKeyPolicy::Error },
        // A snippet could show Secret data.
        with_snippet: false,
        // `ParseLimits` bounds the size. The alias ratio check would reject valid files that reuse one anchor often.
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
    };
    let nodes: Vec<Spanned<ConvertedNode<T>>> = serde_saphyr::from_str_multiple_with_options(text, options)?;
    Ok(nodes.into_iter().map(|node| Document { line: node.referenced.line(), value: node.value.0 }).collect())
}

fn build_depth_error() -> InputError {
    InputError(format!("nested deeper than the limit of {MAX_DEPTH} levels"))
}

/// Replaces the parser's internal messages for exceeded limits with user-facing messages.
fn convert_yaml_error(error: &serde_saphyr::Error) -> InputError {
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let raw_message = error.to_string().to_lowercase();
    let cause = if raw_message.contains("depth {")
        || raw_message.contains("recursion limit")
        || raw_message.contains("nesting")
    {
        build_depth_error()
    } else if ["budget breached", "replay"].iter().any(|pattern| raw_message.contains(pattern)) {
        InputError::new("YAML aliases expand past the limit")
    } else if raw_message.contains("not a finite number") {
        InputError::new("a value parses as a number that JSON cannot represent; put it in quotes")
    } else {
        return InputError(message);
    };
    match error.location() {
        Some(location) => InputError::from_location(format!("line {}", location.line()), cause),
        None => cause,
    }
}

struct ConvertedNode<T>(T);

impl<'de, T: From<Value>> Deserialize<'de> for ConvertedNode<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        YamlNode::deserialize(deserializer).map(|YamlNode(value)| Self(value.into()))
    }
}

struct YamlNode(Value);

impl<'de> Deserialize<'de> for YamlNode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = deserializer.deserialize_any(YamlNodeVisitor)?;
        let cost = size_of::<Value>() + value.as_str().map_or(0, str::len);
        let limits = CURRENT_LIMITS.get();
        let remaining_bytes = limits
            .remaining_bytes
            .checked_sub(cost)
            .ok_or_else(|| de::Error::custom(format!("the parsed input exceeds the limit of {MAX_PARSED_MIB} MiB")))?;
        CURRENT_LIMITS.set(ParseLimits { remaining_bytes, ..limits });
        Ok(Self(value))
    }
}

struct YamlNodeVisitor;

impl<'de> Visitor<'de> for YamlNodeVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can represent")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    /// kubectl sends `1.0` and `1e3` as integers, and the API server rejects a float in an integer field.
    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.to_string().parse::<i64>().map_or_else(|_| value.into(), Value::from))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_string<E>(self, value: String) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(YamlNode(item)) = access.next_element()? {
            items.push(item);
        }
        items.shrink_to_fit();
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(YamlNode(key)) = access.next_key()? {
            let key = match key {
                Value::String(key) => key,
                Value::Bool(_) | Value::Number(_) => key.to_string(),
                _ => {
                    return Err(de::Error::custom(
                        "a key must be a string (is this a template that was not rendered?)",
                    ));
                }
            };
            if fields.contains_key(&key) && !CURRENT_LIMITS.get().allows_duplicate_keys {
                return Err(de::Error::custom(format!("duplicate key {key:?}")));
            }
            fields.insert(key, access.next_value::<YamlNode>()?.0);
        }
        Ok(Value::Object(fields))
    }
}
