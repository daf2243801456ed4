//! Label selectors: the syntax of `kubectl -l`, and matching by the rules of Kubernetes.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Json;
use crate::error::{InputError, reject};

pub type Labels = BTreeMap<String, String>;

/// Reads a map of labels, such as `metadata.labels` or a Service's `spec.selector`. Null is the empty map.
pub fn parse_labels(map: &Value) -> Labels {
    map.iter_fields().map(|(key, value)| (key.clone(), value.as_text().to_owned())).collect()
}

/// Whether `labels` has every entry of `required`, as for `matchLabels` and `nodeSelector`.
pub fn contains_labels(labels: &Labels, required: &Labels) -> bool {
    required.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// Formats each entry of `required` that `labels` lacks as `KEY=VALUE`.
pub fn list_missing_labels(labels: &Labels, required: &Labels) -> Vec<String> {
    let missing = required.iter().filter(|(key, value)| labels.get(*key) != Some(value));
    missing.map(|(key, value)| format!("{key}={value}")).collect()
}

/// A non-empty selector in the syntax of `kubectl -l`. `Display` prints the original text.
#[derive(Debug, Clone)]
pub struct LabelSelector {
    text: String,
    requirements: Vec<Requirement>,
}

impl LabelSelector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.requirements.iter().all(|requirement| requirement.matches(labels))
    }

    /// Builds the fewest labels that match the selector, unless its requirements contradict each other.
    pub fn build_matching_labels(&self) -> Labels {
        self.requirements.iter().filter_map(Requirement::build_matching_label).collect()
    }

    /// Returns the API's `LabelSelector` object, or `None` if the selector uses `<` or `>`, which that type does not
    /// support.
    ///
    /// Equivalent selectors produce the same JSON. The digest of the JSON is part of an admission policy's name, so
    /// the key order and the sort order are a stored format.
    pub fn to_api_selector(&self) -> Option<Value> {
        let mut expressions = Vec::new();
        for requirement in &self.requirements {
            if matches!(requirement.operator, Operator::GreaterThan | Operator::LessThan) {
                return None;
            }
            expressions.push(json!(requirement));
        }
        expressions.sort_by_key(Value::to_string);
        expressions.dedup();
        Some(json!({"matchExpressions": expressions}))
    }
}

impl FromStr for LabelSelector {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        // An empty selector, as from an unset shell variable, would match every object.
        if text.trim().is_empty() {
            reject!("the selector is empty");
        }
        let mut is_in_parentheses = false;
        let parts = text.split(|character| {
            is_in_parentheses = character == '(' || (is_in_parentheses && character != ')');
            character == ',' && !is_in_parentheses
        });
        let Some(requirements) = parts.map(|part| Requirement::parse(part.trim())).collect() else {
            reject!("expected a label selector such as a=b,c!=d or 'a in (b,c)'");
        };
        Ok(Self { text: text.to_owned(), requirements })
    }
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// An item of `matchExpressions` or `matchFields`, in a label selector or a node affinity.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Requirement {
    #[serde(rename = "key")]
    pub key: String,
    #[serde(rename = "operator")]
    pub operator: Operator,
    #[serde(rename = "values", skip_serializing_if = "Option::is_none")]
    values: Option<BTreeSet<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operator {
    #[serde(rename = "In")]
    In,
    #[serde(rename = "NotIn")]
    NotIn,
    #[serde(rename = "Exists")]
    Exists,
    #[serde(rename = "DoesNotExist")]
    DoesNotExist,
    #[serde(rename = "Gt")]
    GreaterThan,
    #[serde(rename = "Lt")]
    LessThan,
    /// An operator that is newer than this program, and matches no label.
    #[serde(other)]
    Unknown,
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        let values: Vec<&str> = self.values.iter().flatten().map(String::as_str).collect();
        match (self.operator, &values[..]) {
            (Operator::In, [value]) => write!(f, "{key}={value}"),
            (Operator::In, _) => write!(f, "{key} in ({})", values.join(",")),
            (Operator::NotIn, _) => write!(f, "{key} notin ({})", values.join(",")),
            (Operator::Exists | Operator::Unknown, _) => f.write_str(key),
            (Operator::DoesNotExist, _) => write!(f, "!{key}"),
            (Operator::GreaterThan, _) => write!(f, "{key}>{}", values.concat()),
            (Operator::LessThan, _) => write!(f, "{key}<{}", values.concat()),
        }
    }
}

impl Requirement {
    fn parse(text: &str) -> Option<Self> {
        let (key, operator, values) = if let Some((head, set)) = text.split_once('(') {
            let (key, operator) = match head.trim_end().rsplit_once(char::is_whitespace)? {
                (key, "in") => (key, Operator::In),
                (key, "notin") => (key, Operator::NotIn),
                _ => return None,
            };
            (key, operator, Some(set.strip_suffix(')')?))
        } else if let Some((key, bound)) = text.split_once(['<', '>']) {
            bound.trim().parse::<i64>().ok()?;
            (key, if text.contains('<') { Operator::LessThan } else { Operator::GreaterThan }, Some(bound))
        } else if let Some((key, value)) = text.split_once("!=") {
            (key, Operator::NotIn, Some(value))
        } else if let Some((key, value)) = text.split_once("==").or_else(|| text.split_once('=')) {
            (key, Operator::In, Some(value))
        } else if let Some(key) = text.strip_prefix('!') {
            (key, Operator::DoesNotExist, None)
        } else {
            (text, Operator::Exists, None)
        };
        let requirement = Self {
            key: key.trim().to_owned(),
            operator,
            values: values.map(|list| list.split(',').map(|value| value.trim().to_owned()).collect()),
        };
        let is_valid = !requirement.key.is_empty()
            && has_only_label_characters(&requirement.key)
            && requirement.values.iter().flatten().all(|value| has_only_label_characters(value));
        is_valid.then_some(requirement)
    }

    /// Returns `None` if the requirement is met without the label.
    pub fn build_matching_label(&self) -> Option<(String, String)> {
        let first_value = self.values.as_ref().and_then(BTreeSet::first);
        let offset_bound = |offset| Some(first_value?.parse::<i64>().ok()?.saturating_add(offset).to_string());
        let value = match self.operator {
            Operator::In => first_value?.clone(),
            Operator::Exists => String::new(),
            Operator::GreaterThan => offset_bound(1)?,
            Operator::LessThan => offset_bound(-1)?,
            Operator::NotIn | Operator::DoesNotExist | Operator::Unknown => return None,
        };
        Some((self.key.clone(), value))
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.matches_value(labels.get(&self.key).map(String::as_str))
    }

    /// `actual` is the value of the label or field `key`, or `None` if the label or field is absent.
    pub fn matches_value(&self, actual: Option<&str>) -> bool {
        let is_listed = || self.values.as_ref().zip(actual).is_some_and(|(values, actual)| values.contains(actual));
        // Kubernetes matches nothing if the label or the bound is not an integer.
        let compare_to_bound = || {
            let bound: i64 = self.values.as_ref()?.first()?.parse().ok()?;
            Some(actual?.parse::<i64>().ok()?.cmp(&bound))
        };
        match self.operator {
            Operator::In => is_listed(),
            Operator::NotIn => !is_listed(),
            Operator::Exists => actual.is_some(),
            Operator::DoesNotExist => actual.is_none(),
            Operator::GreaterThan => compare_to_bound().is_some_and(Ordering::is_gt),
            Operator::LessThan => compare_to_bound().is_some_and(Ordering::is_lt),
            Operator::Unknown => false,
        }
    }
}

fn has_only_label_characters(text: &str) -> bool {
    text.chars().all(|character| character.is_ascii_alphanumeric() || "-_./".contains(character))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selector_matches_kubectl_semantics() {
        let labels = parse_labels(&json!({"zone": "a", "size": "3", "node-role.kubernetes.io/infra": ""}));
        let matches = |text: &str| text.parse::<LabelSelector>().unwrap().matches(&labels);
        for text in ["zone=a", " zone == a, size", "node-role.kubernetes.io/infra=", "x!=y,!x", "size>2,zone in (a,b)"]
        {
            assert!(matches(text), "{text}");
        }
        for text in ["zone=", "zone!=a", "x", "size<3", "zone>1", "zone notin (b, a)", "zone=a,size=4"] {
            assert!(!matches(text), "{text}");
        }
        for text in ["", "a b", "a=b=c", "a,", "a in b", "a>b", "zone: a"] {
            assert!(text.parse::<LabelSelector>().is_err(), "{text}");
        }
    }

    #[test]
    fn equivalent_selectors_serialize_identically() {
        let convert = |text: &str| text.parse::<LabelSelector>().unwrap().to_api_selector();
        let expected = concat!(
            r#"{"matchExpressions":[{"key":"a","operator":"In","values":["1"]},"#,
            r#"{"key":"b","operator":"NotIn","values":["x","y"]},{"key":"c","operator":"DoesNotExist"}]}"#
        );
        for text in ["a=1,b notin (x,y),!c", "!c, b notin (y, x, y), a in (1), a==1"] {
            assert_eq!(convert(text).unwrap().to_string(), expected, "{text}");
        }
        assert_eq!(convert("a=1,size>2"), None);
    }
}
