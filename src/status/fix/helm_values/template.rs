//! Searches the text of a chart's templates for references to tolerations in the values.

use std::collections::{BTreeMap, BTreeSet};

/// The templates of a chart, without those of its subcharts.
#[derive(Default)]
pub struct ChartTemplates<'a> {
    /// Keyed by the path in the chart.
    files: BTreeMap<&'a str, &'a str>,
    /// The text after each `define`, up to the next one. Keyed by the name.
    definitions: BTreeMap<&'a str, &'a str>,
}

#[derive(Debug, Default)]
pub struct TemplateReferences {
    /// The paths below `.Values` in the object's own file.
    pub direct_paths: BTreeSet<Vec<String>>,
    /// The paths in included templates, in which `.Values` can be bound to another map.
    pub included_paths: BTreeSet<Vec<String>>,
    /// Whether a reference is relative to another value, as in `with .Values.agent` and `.tolerations`.
    pub has_relative_reference: bool,
    /// Whether a template of another chart, which the release does not store, is included.
    pub has_unknown_include: bool,
}

pub fn is_toleration_key(key: &str) -> bool {
    key.to_lowercase().contains("toleration")
}

impl<'a> ChartTemplates<'a> {
    pub fn add_file(&mut self, path: &'a str, text: &'a str) {
        self.files.insert(path, text);
        for definition in text.split("define \"").skip(1) {
            self.definitions.extend(definition.split_once('"'));
        }
    }

    /// Searches the documents of `kind` in the file `path`, and the templates that those include.
    pub fn find_references(&self, path: &str, kind: &str) -> Option<TemplateReferences> {
        let text = self.files.get(path)?;
        let mut documents: Vec<&str> =
            text.split("\n---").filter(|document| document.contains(&format!("\nkind: {kind}"))).collect();
        if documents.is_empty() {
            documents.push(text);
        }
        let mut references = TemplateReferences::default();
        let mut pending: Vec<(&str, bool)> = documents.into_iter().map(|document| (document, true)).collect();
        let mut included_names = BTreeSet::new();
        while let Some((text, is_direct)) = pending.pop() {
            for action in text.split("{{").skip(1).filter_map(|suffix| suffix.split("}}").next()) {
                if action.trim_start_matches(['-', ' ']).starts_with("/*") {
                    continue;
                }
                references.add_action(action, is_direct);
                let calls = ["include \"", "template \""].into_iter().flat_map(|keyword| action.split(keyword).skip(1));
                for name in calls.filter_map(|call| call.split('"').next()) {
                    match self.definitions.get(name) {
                        Some(definition) if included_names.insert(name) => pending.push((definition, false)),
                        Some(_) => {}
                        None => references.has_unknown_include = true,
                    }
                }
            }
        }
        Some(references)
    }
}

impl TemplateReferences {
    fn add_action(&mut self, action: &str, is_direct: bool) {
        let is_separator = |character: char| !character.is_alphanumeric() && !"._$\"".contains(character);
        for token in action.split(is_separator).filter(|token| is_toleration_key(token)) {
            match token.split_once(".Values.") {
                Some((_, path)) => {
                    let path: Vec<String> = path.split('.').map(str::to_owned).collect();
                    // A flag such as `tolerations.enabled` is not a list.
                    if path.last().is_some_and(|key| is_toleration_key(key)) {
                        if is_direct { &mut self.direct_paths } else { &mut self.included_paths }.insert(path);
                    }
                }
                // A quoted key is an argument of `index`, `get` or `dig`. Any other quoted text names a template.
                None if token.starts_with('"') => self.has_relative_reference |= !token.contains('.'),
                None => self.has_relative_reference |= token.contains('.'),
            }
        }
    }
}
