//! Field paths in Kubernetes notation, such as `spec.containers[0].env`, and path patterns with `*` and `?`.

use std::{fmt, str::FromStr};

use serde_json::Value;

use super::{
    Json,
    canonical::{format_list, quote_string},
};
use crate::error::{InputError, reject};

/// Exceeds the nesting depth of any object that the API server stores.
const MAX_SEGMENTS: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PathSegment {
    Key(String),
    Index(usize),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FieldPath(pub Vec<PathSegment>);

/// A path pattern that matches zero or more fields of an object.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FieldPattern(Vec<PatternSegment>);

#[derive(Debug, Clone, PartialEq, Eq)]
enum PatternSegment {
    /// A literal key or index.
    Literal(PathSegment),
    /// `[*]`: every item of a list.
    EachItem,
    /// `.*`: every value of a map.
    EachValue,
    /// `?`: the preceding segment is optional.
    IfPresent,
}

impl FromStr for FieldPattern {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let build_syntax_error = || {
            InputError(format!(
                "{text:?} is not a field path like spec.tolerations, spec.sets[0].tolerations, \
                 spec.zones[*].tolerations, spec.pools.*.tolerations or spec.modeA?.tolerations"
            ))
        };
        let mut pattern_segments = Vec::new();
        for part in text.strip_prefix('.').unwrap_or(text).split('.') {
            for (token_index, token) in part.split('[').enumerate() {
                let bare_token = token.strip_suffix('?').unwrap_or(token);
                pattern_segments.push(match (token_index, bare_token) {
                    (0, "*") => PatternSegment::EachValue,
                    (0, key) if key.is_empty() || key.contains([']', '*', '?']) => return Err(build_syntax_error()),
                    (0, key) => PatternSegment::Literal(PathSegment::Key(key.to_owned())),
                    (_, "*]") => PatternSegment::EachItem,
                    (_, index) => PatternSegment::Literal(PathSegment::Index(
                        index.strip_suffix(']').and_then(|index| index.parse().ok()).ok_or_else(build_syntax_error)?,
                    )),
                });
                if token.ends_with('?') {
                    pattern_segments.push(PatternSegment::IfPresent);
                }
            }
        }
        if pattern_segments.len() > MAX_SEGMENTS {
            reject!("a field path has at most {MAX_SEGMENTS} segments");
        }
        Ok(Self(pattern_segments))
    }
}

impl FieldPattern {
    /// Input of the stored `settings` digest. The literals are a stored format, not the names of Rust items.
    pub fn to_canonical_text(&self) -> String {
        let format_segment = |pattern_segment: &PatternSegment| match pattern_segment {
            PatternSegment::Literal(PathSegment::Key(key)) => format!("Into(Key({}))", quote_string(key)),
            PatternSegment::Literal(PathSegment::Index(index)) => format!("Into(Index({index}))"),
            PatternSegment::EachItem => "EachItem".to_owned(),
            PatternSegment::EachValue => "EachValue".to_owned(),
            PatternSegment::IfPresent => "IfPresent".to_owned(),
        };
        format!("FieldPattern({})", format_list(&self.0, format_segment))
    }

    /// Iterates over the segments, omitting `?` markers. Yields `None` for the wildcards `[*]` and `.*`.
    pub fn iter_segments(&self) -> impl Iterator<Item = Option<&PathSegment>> {
        self.0.iter().filter_map(|pattern_segment| match pattern_segment {
            PatternSegment::Literal(segment) => Some(Some(segment)),
            PatternSegment::EachItem | PatternSegment::EachValue => Some(None),
            PatternSegment::IfPresent => None,
        })
    }

    /// Returns the name and path of each field of `object` that the pattern matches. The fields need not exist yet.
    ///
    /// A list item that `[*]` matches is identified by its `name` field if unique, which is stable under reordering.
    pub fn expand_paths(&self, object: &Value) -> Result<Vec<(String, FieldPath)>, InputError> {
        let mut paths = vec![(String::new(), FieldPath(Vec::new()))];
        for (segment_index, pattern_segment) in self.0.iter().enumerate() {
            let is_last_segment = segment_index + 1 == self.0.len();
            let mut next_paths = Vec::new();
            for (name, path) in paths {
                let mut push_child = |segment: PathSegment, item_name: Option<&str>| {
                    let name = match (&segment, item_name) {
                        (_, Some(item_name)) => format!("{name}[name={item_name}]"),
                        (PathSegment::Key(key), _) if name.is_empty() => key.clone(),
                        (PathSegment::Key(key), _) => format!("{name}.{key}"),
                        (PathSegment::Index(index), _) => format!("{name}[{index}]"),
                    };
                    next_paths.push((name, FieldPath([&path.0[..], &[segment]].concat())));
                };
                match (pattern_segment, path.get_value(object)) {
                    (PatternSegment::Literal(segment), _) => push_child(segment.clone(), None),
                    (PatternSegment::IfPresent, Value::Null) => {}
                    (PatternSegment::IfPresent, _) => next_paths.push((name, path)),
                    (PatternSegment::EachItem, Value::Array(items)) => {
                        for (index, item) in items.iter().enumerate() {
                            let is_unique = items.iter().filter(|other| other["name"] == item["name"]).count() == 1;
                            let item_name = if is_unique { item["name"].as_str() } else { None };
                            push_child(PathSegment::Index(index), item_name);
                        }
                    }
                    (PatternSegment::EachValue, Value::Object(fields)) => {
                        for (key, value) in fields {
                            // Skip scalar siblings, such as an `enabled` flag in a map of node pools.
                            if is_last_segment || value.is_object() || value.is_array() {
                                push_child(PathSegment::Key(key.clone()), None);
                            }
                        }
                    }
                    (_, Value::Null) => reject!("the object has no {name}; write {name}? if the field is optional"),
                    (PatternSegment::EachItem, _) => reject!("{name} is not a list; for each value of a map, write .*"),
                    (PatternSegment::EachValue, _) => {
                        reject!("{name} is not a map; for each item of a list, write [*]")
                    }
                }
            }
            paths = next_paths;
        }
        Ok(paths)
    }
}

impl FromStr for FieldPath {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let segments: Option<Vec<_>> =
            text.parse::<FieldPattern>()?.iter_segments().map(Option::<&PathSegment>::cloned).collect();
        segments.map(Self).ok_or_else(|| InputError(format!("{text:?} has a wildcard; specify a single field")))
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(segment_index, segment)| match segment {
            PathSegment::Key(key) if segment_index == 0 => f.write_str(key),
            PathSegment::Key(key) => write!(f, ".{key}"),
            PathSegment::Index(index) => write!(f, "[{index}]"),
        })
    }
}

impl FieldPath {
    pub fn from_keys(keys: &[&str]) -> Self {
        Self(Vec::new()).with_keys(keys)
    }

    pub fn with_keys(mut self, keys: &[&str]) -> Self {
        self.0.extend(keys.iter().map(|key| PathSegment::Key((*key).to_owned())));
        self
    }

    pub fn with_index(mut self, index: usize) -> Self {
        self.0.push(PathSegment::Index(index));
        self
    }

    /// Returns the keys that precede the first list index.
    pub fn get_leading_keys(&self) -> Vec<&str> {
        self.0
            .iter()
            .map_while(|segment| if let PathSegment::Key(key) = segment { Some(key.as_str()) } else { None })
            .collect()
    }

    pub fn get_value<'a>(&self, object: &'a Value) -> &'a Value {
        self.0.iter().fold(object, |value, segment| match segment {
            PathSegment::Key(key) => &value[key],
            PathSegment::Index(index) => &value[index],
        })
    }

    /// Returns the value at this path in `object`. Creates missing parent maps, but not missing list items.
    pub fn ensure_value<'a>(&self, object: &'a mut Value) -> Option<&'a mut Value> {
        self.0.iter().try_fold(object, |value, segment| match segment {
            PathSegment::Key(key) => value.ensure_path(&[key]),
            PathSegment::Index(index) => value.get_mut(index),
        })
    }

    pub fn remove_value(&self, object: &mut Value) -> Option<Value> {
        let (last, parents) = self.0.split_last()?;
        let parent = Self(parents.to_vec()).ensure_value(object)?;
        match last {
            PathSegment::Key(key) => parent.remove_path(&[key]),
            PathSegment::Index(index) => {
                let items = parent.as_array_mut()?;
                (*index < items.len()).then(|| items.remove(*index))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn expand_pattern(pattern: &str) -> Result<Vec<String>, InputError> {
        let object = json!({"spec": {"modeA": {}, "none": [], "zones": [{"name": "a", "x": {}}, {}],
            "pools": {"enabled": true, "p": {}, "q": {}}}});
        Ok(pattern.parse::<FieldPattern>()?.expand_paths(&object)?.into_iter().map(|(name, _)| name).collect())
    }

    #[test]
    fn pattern_expands_wildcards_and_optional_segments() {
        for (pattern, expected) in [
            (".spec.zones[1].t", &["spec.zones[1].t"][..]),
            ("spec.zones[*].t", &["spec.zones[name=a].t", "spec.zones[1].t"]),
            ("spec.zones[*].x?.t", &["spec.zones[name=a].x.t"]),
            ("spec.pools.*.t", &["spec.pools.p.t", "spec.pools.q.t"]),
            ("spec.modeA?.t", &["spec.modeA.t"]),
            ("spec.modeB?.t", &[]),
            ("spec.zones[2]?.t", &[]),
            ("spec.none[*].t", &[]),
            ("spec.absent?[*].t", &[]),
        ] {
            assert_eq!(expand_pattern(pattern).unwrap(), expected, "{pattern}");
        }
    }

    #[test]
    fn malformed_or_mismatched_pattern_is_rejected() {
        for pattern in ["spec.zonez[*].t", "spec.pools[*].t", "spec.zones.*.t", "a..b", "a[", "a??", "?", "a*", "a[-1]"]
        {
            assert!(expand_pattern(pattern).is_err(), "{pattern}");
        }
    }
}
