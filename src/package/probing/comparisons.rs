//! Finds the constants with which a chart's templates compare a value. No sample would reveal a branch such as
//! `eq .Values.mode "legacy"`, so each such constant becomes a probe.

use std::collections::BTreeSet;

use regex_lite::Regex;

use crate::{
    error::{ErrorLocation, InputError},
    values::definition::ValuePath,
};

/// The number of actions after `with VALUE` in which `.` is taken to be the value.
const WITH_BLOCK_LENGTH: usize = 8;

/// The number of named templates through which a value is followed.
const MAX_INCLUDE_DEPTH: usize = 3;

#[derive(Debug, Default)]
pub struct Comparisons {
    /// The operands of `eq`, `ne` and `has`.
    pub equal_texts: BTreeSet<String>,
    /// The operands of functions such as `contains` and `trimSuffix`.
    pub partial_texts: BTreeSet<String>,
    pub numbers: BTreeSet<i64>,
    /// The operands of `regexMatch`.
    pub patterns: BTreeSet<String>,
    /// The value is an operand of `semverCompare`.
    pub is_version: bool,
    /// A template reads a field inside the value.
    pub is_field_read: bool,
}

/// The text between `{{` and `}}` of every action, by template file.
pub struct TemplateActions<'a>(Vec<Vec<&'a str>>);

impl<'a> TemplateActions<'a> {
    pub fn new(templates: impl Iterator<Item = &'a str>) -> Self {
        let list_actions = |template: &'a str| {
            let actions = template.split("{{").skip(1).filter_map(|part| Some(part.split_once("}}")?.0));
            actions
                .map(|action| action.trim_matches(['-', ' ', '\n']))
                .filter(|action| !action.starts_with("/*"))
                .collect()
        };
        Self(templates.map(list_actions).collect())
    }

    pub fn find_comparisons(&self, path: &ValuePath) -> Result<Comparisons, InputError> {
        let keys = path.to_keys();
        let key = regex_lite::escape(path.get_last_key());
        let parent = regex_lite::escape(keys.iter().rev().nth(1).unwrap_or(&"Values"));
        // A template can reach the value through a variable, a `with` block or a dependency's own `.Values`.
        let reference = compile_regex(&format!(r#"(\.{parent}|\.Values|\$\w*|^|[\s()])\.{key}\b|"{key}""#))?;
        let exact_reference = compile_regex(&format!(r"\.{parent}\.{key}\b(\.\w)?"))?;
        let quoted_text = compile_regex(r#""((?:[^"\\]|\\.)*)"|`([^`]*)`"#)?;

        let mut comparisons = Comparisons::default();
        for action in self.find_related_actions(path.get_last_key(), &reference) {
            let mut texts = Vec::new();
            for found in quoted_text.find_iter(action).map(|found| found.as_str()) {
                let is_template_name = action.contains(&format!("include {found}"));
                let text: String = serde_json::from_str(found).unwrap_or_else(|_| found.trim_matches('`').to_owned());
                if !is_template_name && !text.is_empty() {
                    texts.push(text);
                }
            }
            let code = quoted_text.replace_all(action, " ");
            let tokens: Vec<&str> =
                code.split(|character: char| character.is_whitespace() || "()|".contains(character)).collect();
            let calls_any = |names: &str| names.split(' ').any(|name| tokens.contains(&name));
            if calls_any("eq ne has hasKey index get list") {
                comparisons.equal_texts.extend(texts.iter().cloned());
            }
            if calls_any("contains hasPrefix hasSuffix trimPrefix trimSuffix trimAll replace split splitList") {
                comparisons.partial_texts.extend(texts.iter().cloned());
            }
            if calls_any("eq ne lt le gt ge min max") {
                comparisons
                    .numbers
                    .extend(tokens.iter().filter_map(|token| token.trim_suffix(".0").parse::<i64>().ok()));
            }
            if let Some(captures) = exact_reference.captures(action) {
                comparisons.is_field_read |= captures.get(1).is_some();
                comparisons.is_version |= calls_any("semverCompare semver");
                if calls_any("regexMatch mustRegexMatch") {
                    comparisons.patterns.extend(texts.into_iter().next());
                }
            }
        }
        Ok(comparisons)
    }

    /// Returns the actions that match `reference`, and those that use a variable, a `with` block or a named template
    /// that such an action defines.
    fn find_related_actions(&self, key: &str, reference: &Regex) -> BTreeSet<&'a str> {
        let mut related_actions = BTreeSet::new();
        let mut template_names = BTreeSet::new();
        for _ in 0..MAX_INCLUDE_DEPTH {
            for actions in &self.0 {
                collect_related_actions(actions, key, reference, &mut template_names, &mut related_actions);
            }
        }
        related_actions
    }
}

/// `template_names` are the named templates that print the value, each in quotes.
fn collect_related_actions<'a>(
    actions: &[&'a str],
    key: &str,
    reference: &Regex,
    template_names: &mut BTreeSet<&'a str>,
    related_actions: &mut BTreeSet<&'a str>,
) {
    let mut variables: Vec<&str> = Vec::new();
    let mut template_name = None;
    let mut with_block_end = 0;
    for (index, action) in actions.iter().enumerate() {
        let tokens: Vec<&str> = action.split([' ', '\n', '(', ')']).filter(|token| !token.is_empty()).collect();
        if let ["define", name, ..] = tokens[..] {
            template_name = Some(name);
            variables.clear();
            continue;
        }
        let is_alias = |token: &&str| {
            variables.contains(token) || template_names.contains(token) || (*token == "." && index < with_block_end)
        };
        let is_related = tokens.iter().any(is_alias) || (action.contains(key) && reference.is_match(action));
        if !is_related {
            continue;
        }
        related_actions.insert(*action);
        match tokens[..] {
            [variable, ":=" | "=", ..] => variables.push(variable),
            ["with", ..] => with_block_end = index + 1 + WITH_BLOCK_LENGTH,
            ["if" | "else", ..] => {}
            _ => template_names.extend(template_name),
        }
    }
}

fn compile_regex(pattern: &str) -> Result<Regex, InputError> {
    Regex::new(pattern).with_location("cannot search the chart's templates")
}
