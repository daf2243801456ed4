//! Builds the `spec` of a MutatingAdmissionPolicy.
//!
//! Names, namespaces and selectors are set in the dedicated `matchConstraints` fields. Values in CEL expressions are
//! encoded as JSON, because JSON strings, numbers and lists are also valid CEL literals.

use serde_json::{Value, json};

use super::{ObjectSelection, policy::Policy, whitelist};
use crate::{
    object::{Json, keys, pod},
    toleration::Toleration,
};

/// The fields that identify a toleration, each with its default value.
const IDENTITY_FIELDS: [(&str, &str); 4] = [("key", ""), ("operator", "Equal"), ("value", ""), ("effect", "")];

/// Evaluates to `NAMESPACE/NAME`.
const OBJECT_NAME_EXPRESSION: &str = "request.namespace + '/' + object.metadata.?name.orValue('')";

pub fn build_spec(policy: &Policy) -> Value {
    let resource = &policy.resource;
    let mut rule = json!({"apiGroups": [resource.get_group()], "apiVersions": ["v1"], "resources": [resource.plural],
        "operations": ["CREATE", "UPDATE"], "scope": "*"});
    if let ObjectSelection::Name(name) = &policy.selection {
        rule.set_path(&["resourceNames"], json!([name]));
    }
    let mut constraints = json!({"resourceRules": [rule], "objectSelector": policy.object_selector});
    if let Some(namespace) = &policy.namespace {
        constraints.set_path(&["namespaceSelector", "matchLabels", "kubernetes.io/metadata.name"], namespace.as_str());
    }
    let path = [pod::get_template_path(&resource.build_id("", "")).unwrap_or_default(), &["spec"]].concat();
    let build_identities_expression = |object: &str| {
        let fields = IDENTITY_FIELDS.map(|(field, default_value)| format!("t.?{field}.orValue('{default_value}')"));
        format!("{object}.{}.?tolerations.orValue([]).map(t, {})", path.join("."), fields.join(" + ' ' + "))
    };
    let previous_expression = format!("oldObject == null ? [] : {}", build_identities_expression("oldObject"));
    let pointer = format!("/{}/tolerations", path.join("/"));
    json!({
        "failurePolicy": "Ignore",
        "reinvocationPolicy": "IfNeeded",
        "matchConstraints": constraints,
        "matchConditions": build_match_conditions(policy),
        "variables": [
            {"name": "entries", "expression": format!("object.{}.?tolerations.orValue([])", path.join("."))},
            {"name": "present", "expression": build_identities_expression("object")},
            {"name": "previous", "expression": previous_expression},
        ],
        "mutations": build_mutations(policy, &pointer),
    })
}

/// Builds the `matchConditions` for the rules of [`super::edit::find_skip_reason`] and for the excluded objects of
/// `policy`.
fn build_match_conditions(policy: &Policy) -> Vec<Value> {
    let build_condition = |name: &str, expression: String| json!({"name": name, "expression": expression});
    let build_has_key_expression = |map: &str, key: &str| format!("object.metadata.?{map}[?'{key}'].hasValue()");
    let mut conditions = vec![build_condition(
        "not-managed",
        format!(
            "!({} && {})",
            build_has_key_expression("labels", keys::MANAGED_LABEL),
            build_has_key_expression("annotations", keys::CLAIM_ANNOTATION)
        ),
    )];
    if policy.resource.kind == "Deployment" {
        let expression = format!("!object.spec.template.spec.containers.exists(c, c.name == '{}')", keys::PROGRAM_NAME);
        conditions.push(build_condition("not-a-deployer", expression));
    }
    if !policy.record.excluded_objects.is_empty() {
        conditions.push(build_condition(
            "not-excepted",
            format!("!({OBJECT_NAME_EXPRESSION} in {})", json!(policy.record.excluded_objects)),
        ));
    }
    conditions
}

fn build_mutations(policy: &Policy, pointer: &str) -> Vec<Value> {
    let deferred_objects = &policy.record.deferred_objects;
    let mut expressions = Vec::new();
    for entry in &policy.record.tolerations {
        let mutation = build_mutation(policy, entry, pointer);
        if deferred_objects.is_empty() {
            expressions.push(mutation);
        } else {
            let names = json!(Vec::from_iter(deferred_objects.keys()));
            expressions.push(format!("{OBJECT_NAME_EXPRESSION} in {names} ? [] :\n{mutation}"));
        }
    }
    let mut deferred_entries: Vec<&Toleration> = Vec::new();
    for entry in deferred_objects.values().flatten() {
        if !deferred_entries.contains(&entry) {
            deferred_entries.push(entry);
        }
    }
    for entry in deferred_entries {
        let objects = deferred_objects.iter().filter(|(_, entries)| entries.contains(entry));
        let names = json!(objects.map(|(name, _)| name).collect::<Vec<_>>());
        let mutation = build_mutation(policy, entry, pointer);
        expressions.push(format!("!({OBJECT_NAME_EXPRESSION} in {names}) ? [] :\n{mutation}"));
    }
    expressions
        .iter()
        .map(|expression| json!({"patchType": "JSONPatch", "jsonPatch": {"expression": expression}}))
        .collect()
}

fn read_identity_fields(entry: &Toleration) -> [String; 4] {
    let fields = entry.to_value();
    IDENTITY_FIELDS.map(|(field, default_value)| {
        fields[field].as_str().filter(|text| !text.is_empty()).unwrap_or(default_value).to_owned()
    })
}

/// Builds the CEL form of `t.covers_toleration(entry)`.
fn build_covers_expression(entry: &Toleration) -> String {
    let [key, operator, value, effect] = read_identity_fields(entry).map(Value::from);
    format!(
        "(t.?key.orValue('') in ['', {key}] && t.?effect.orValue('') in ['', {effect}] && \
         (t.?operator.orValue('') == 'Exists' || \
         (t.?operator.orValue('Equal') == {operator} && t.?value.orValue('') == {value})))"
    )
}

/// Builds the CEL form of [`Toleration::shortens_toleration`]: some `NoExecute` taint matches both `variable` and
/// `entry`, and their durations satisfy `comparison`.
fn build_duration_comparison(entry: &Toleration, variable: &str, comparison: char) -> String {
    if !entry.can_prevent_eviction() {
        return "false".to_owned();
    }
    let [key, operator, value, _] = read_identity_fields(entry).map(Value::from);
    let seconds = entry.get_seconds().unwrap_or(i64::MAX);
    let mut conditions = vec![
        format!("{variable}.?tolerationSeconds.orValue({}) {comparison} {seconds}", i64::MAX),
        format!("{variable}.?effect.orValue('') in ['', 'NoExecute']"),
    ];
    if !entry.matches_any_key() {
        conditions.push(format!("{variable}.?key.orValue('') in ['', {key}]"));
    }
    if operator == "Equal" {
        conditions.push(format!(
            "({variable}.?operator.orValue('Equal') != 'Equal' || {variable}.?value.orValue('') == {value})"
        ));
    }
    format!("({})", conditions.join(" && "))
}

/// Builds the CEL form of [`super::insertion::admit_entry`], which also adds the [`super::admitted`] annotation.
///
/// The API server runs policies in an unspecified order, so the index of an existing entry comes from `oldObject`.
fn build_mutation(policy: &Policy, entry: &Toleration, pointer: &str) -> String {
    let fields = entry.to_value();
    let identity = json!(read_identity_fields(entry).join(" "));
    let literals = fields.iter_fields().filter(|(_, value)| !value.is_null());
    let value = literals.map(|(name, value)| format!("{}: dyn({value})", json!(name))).collect::<Vec<_>>().join(", ");
    let (key, record) = policy.build_admitted_entry(entry).to_annotation();
    // CEL cannot parse the whitelist annotation, so a policy for all namespaces skips every namespace that has a
    // whitelist. For a single namespace, the whitelist is checked before the policy is written.
    let whitelist_condition = match policy.namespace {
        Some(_) => String::new(),
        None => format!(
            " ||\n!(namespaceObject.metadata.?annotations[?'{}'].orValue('') in ['', '[]'])",
            whitelist::WHITELIST_ANNOTATION
        ),
    };
    let covers = build_covers_expression(entry);
    let is_shorter = build_duration_comparison(entry, "t", '<');
    let is_longer = build_duration_comparison(entry, "u", '>');
    format!(
        "{identity} in variables.present{whitelist_condition} ||\n\
         (!({identity} in variables.previous) &&\n  \
         (variables.entries.filter(t, {is_shorter} || {covers}).map(t, !{is_shorter}) + [false])[0]) ? [] :\n\
         (size(variables.present) > 0 ? [] : [JSONPatch{{op: 'add', path: '{pointer}', value: []}}]) +\n\
         (has(object.metadata.annotations) ? [] : [JSONPatch{{op: 'add', path: '/metadata/annotations', value: {{}}}}]) +\n\
         [JSONPatch{{op: 'add', value: {{{value}}},\n  \
         path: '{pointer}/' + string((({identity} in variables.previous ?\n    \
         variables.present.map(p, variables.previous.indexOf(p) > variables.previous.indexOf({identity})) :\n    \
         variables.entries.map(t, {is_shorter} && !variables.entries.exists(u, {is_longer}))\n  \
         ) + [true]).indexOf(true))}},\n \
         JSONPatch{{op: 'add', path: '/metadata/annotations/{}', value: {}}}]",
        key.replace('/', "~1"),
        json!(record),
    )
}
