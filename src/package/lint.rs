//! Checks and fixes the yamllint whitespace rules that Red Hat certification enforces on a bundle.

use super::{
    builder::BundleBuilder,
    bundle::{Bundle, BundleFiles},
    findings::{FindingId, Findings, REPACKAGE_FIX},
};
use crate::{
    error::{ErrorLocation, InputError},
    manifest::{parse, parse::ParseLimits},
    object::yaml::{find_whitespace_violation, to_yaml_documents},
};

/// Returns the name, content and violated yamllint rule of each YAML file in `files` that violates a rule.
fn find_whitespace_violations(files: &BundleFiles) -> impl Iterator<Item = (&String, &str, &'static str)> {
    let is_yaml = |name: &str| matches!(name.rsplit('.').next(), Some("yaml" | "yml"));
    files.iter().filter(move |(name, _)| is_yaml(name)).filter_map(|(name, bytes)| {
        let text = std::str::from_utf8(bytes).ok().filter(|text| !text.is_empty())?;
        let rule = match find_whitespace_violation(text) {
            Some(rule) => rule,
            None if !text.ends_with('\n') => "new-line-at-end-of-file",
            None => return None,
        };
        Some((name, text, rule))
    })
}

/// Fixes the whitespace violations in the output bundle by trimming, which preserves comments. If trimming would change
/// a YAML value, the file is serialized again and its comments are lost.
pub fn normalize_whitespace(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let parse_values = |text: &str| {
        parse::parse_documents(text, &mut ParseLimits::default())
            .map(|documents| documents.into_iter().map(|document| document.value).collect::<Vec<_>>())
    };
    let mut normalized_files = Vec::new();
    for (name, text, rule) in find_whitespace_violations(&builder.output.files) {
        // Skip invalid YAML: such a file is not an input of OLM.
        let Ok(original_values) = parse_values(text) else { continue };
        let mut lines: Vec<&str> = text.trim_matches(['\r', '\n']).trim_end().lines().map(str::trim_end).collect();
        lines.dedup_by(|line, previous_line| line.is_empty() && previous_line.is_empty());
        let trimmed_text = lines.join("\n") + "\n";
        let normalized_text = if parse_values(&trimmed_text).is_ok_and(|values| values == original_values) {
            trimmed_text
        } else {
            to_yaml_documents(&original_values).with_location(name)?
        };
        builder.notes.push(format!("normalized the whitespace in {name}, which violated the yamllint rule {rule}"));
        normalized_files.push((name.clone(), normalized_text.into_bytes()));
    }
    builder.output.files.extend(normalized_files);
    Ok(())
}

pub fn check_whitespace(bundle: &Bundle, findings: &mut Findings) {
    for (name, _, rule) in find_whitespace_violations(&bundle.files) {
        let message = format!("the file violates the yamllint rule {rule}");
        findings.add_finding(FindingId::Yamllint, name, message, REPACKAGE_FIX);
    }
}
