//! The names that identify an installation: its lineage, and the default name of its record.

use crate::object::keys;

/// Returns the default record name, which `--record` overrides.
pub fn format_record_name(installation_name: &str) -> String {
    let name = installation_name.to_lowercase().replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    format!("{}-{}", keys::PROGRAM_NAME, name.get(..200).unwrap_or(&name).trim_matches('-'))
}

/// Removes a version such as `-1.2.3`, `-v2` or `-1.0.0-rc1` from the end of `name`.
pub fn trim_trailing_version(name: &str) -> &str {
    for (index, _) in name.match_indices('-') {
        let suffix = &name[index + 1..];
        if starts_with_version(suffix) && suffix.trim_prefix('v').split(['.', '-', '+']).all(is_version_segment) {
            return &name[..index];
        }
    }
    name
}

/// Truncates `name` at its first version-like segment, as formats 1 and 2 did. `ibm-v7000-csi` becomes `ibm`.
pub fn trim_from_first_version(name: &str) -> &str {
    let mut dashes = name.match_indices('-');
    dashes.find(|(index, _)| starts_with_version(&name[index + 1..])).map_or(name, |(index, _)| &name[..index])
}

/// By convention a CSV is named `PACKAGE.vVERSION`. Some are named `PACKAGE-vVERSION` or `PACKAGE.VERSION`.
pub fn parse_csv_package(csv_name: &str) -> &str {
    let name = csv_name.split_once(".v").map_or_else(|| trim_trailing_version(csv_name), |(package, _)| package);
    name.split('.').next().unwrap_or(name)
}

/// A bare number is not treated as a version, because it is more likely an instance number.
fn starts_with_version(text: &str) -> bool {
    match text.strip_prefix('v') {
        Some(number) => number.starts_with(|character: char| character.is_ascii_digit()),
        None => text.split_once('.').is_some_and(|(major, _)| major.parse::<u32>().is_ok()),
    }
}

/// Whether `segment` is a number, a prerelease label with optional surrounding numbers, or a commit hash.
fn is_version_segment(segment: &str) -> bool {
    let label = segment.trim_matches(|character: char| character.is_ascii_digit());
    let hash = segment.trim_prefix('g');
    ["", "alpha", "beta", "rc", "pre", "dev", "snapshot"].contains(&label)
        || (hash.len() >= 7 && hash.chars().all(|character| character.is_ascii_hexdigit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_trailing_version_is_trimmed() {
        for suffix in ["", "-25.7.0", "-v2", "-v1-2-3", "-v1beta1", "-1.0.0-rc1", "-1.0.0-alpha.2", "-1.2.3-4-g0a1b2c3"]
        {
            for name in ["agent-deployer", "ibm-v7000-csi", "agent-1.2-east"] {
                assert_eq!(trim_trailing_version(&format!("{name}{suffix}")), name);
            }
        }
        assert_eq!(trim_trailing_version("agent-2"), "agent-2");
    }

    #[test]
    fn the_package_is_parsed_from_each_style_of_csv_name() {
        for (csv_name, expected) in
            [("engine-v2.v1.0.0", "engine-v2"), ("engine-v2.3.4", "engine"), ("engine.1.0.0", "engine")]
        {
            assert_eq!(parse_csv_package(csv_name), expected);
        }
    }
}
