//! A list of tolerations that is stored as YAML in a string.

use crate::{error::InputError, manifest::parse, object::yaml::to_yaml, toleration::Toleration};

pub fn parse_list(text: &str) -> Option<Vec<Toleration>> {
    Toleration::parse_list(&parse::parse_single_document(text).ok()?).ok()
}

/// Returns `text`, edited so that it parses as `desired`. Preserves the owner's formatting and comments, unless the
/// edited text would not parse as `desired`.
pub fn rewrite_list(text: &str, desired: &[Toleration]) -> Result<String, InputError> {
    let first_item = text.lines().find(|line| line.trim_start().starts_with("- "));
    let indent = first_item.and_then(|line| line.split('-').next()).unwrap_or_default();
    let format_item = |entry: &Toleration| {
        Ok::<_, InputError>(textwrap::indent(&to_yaml(&Toleration::to_list(std::slice::from_ref(entry)))?, indent))
    };
    let current = parse_list(text).unwrap_or_default();
    let mut edited = text.to_owned();
    for removed in current.iter().filter(|entry| !desired.contains(entry)) {
        edited = edited.replacen(&format_item(removed)?, "", 1);
    }
    for added in desired.iter().filter(|entry| !current.contains(entry)) {
        if !edited.is_empty() && !edited.ends_with('\n') {
            edited.push('\n');
        }
        edited.push_str(&format_item(added)?);
    }
    if parse_list(&edited).as_deref() == Some(desired) {
        Ok(edited)
    } else if text.trim_start().starts_with('[') {
        // The owner may parse only JSON, which is also valid YAML.
        Ok(Toleration::to_list(desired).to_string())
    } else {
        to_yaml(&Toleration::to_list(desired))
    }
}
