//! Determines the successors of a dropped DaemonSet: the DaemonSets that the last release with that DaemonSet did not
//! have.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::object::{Json, LiveMetadata, ObjectId, compute_short_digest, keys};

/// Returns the value of [`keys::SIBLINGS_ANNOTATION`] for a release with the DaemonSets `ids`, whose namespaces must be
/// resolved.
pub fn format_siblings(ids: &[ObjectId]) -> Option<String> {
    let digests: BTreeSet<String> = ids.iter().map(compute_id_digest).collect();
    (digests.len() > 1).then(|| Vec::from_iter(digests).join(","))
}

/// Returns the value of [`keys::REPLACED_LABEL`] for the DaemonSet `id`, whose name can be longer than a label value.
pub fn compute_replaced_label(id: &ObjectId) -> String {
    compute_short_digest(&id.name)
}

/// Returns the annotations of `daemon_set` that [`is_successor`] reads, for the pods that outlive it.
pub fn build_release_annotations(daemon_set: &Value) -> Value {
    json!({
        keys::SIBLINGS_ANNOTATION: daemon_set.get_annotation(keys::SIBLINGS_ANNOTATION),
        keys::TEMPLATE_DIGEST_ANNOTATION: daemon_set.get_annotation(keys::TEMPLATE_DIGEST_ANNOTATION),
    })
}

/// `candidate` is a DaemonSet of the current release, and `dropped` is a DaemonSet or a pod that has outlived one. Both
/// objects are live, or the result of a dry run.
pub fn is_successor(candidate: &Value, dropped: &Value) -> bool {
    if dropped.get_label(keys::REPLACED_LABEL) == Some(&compute_replaced_label(&ObjectId::from_object(candidate))) {
        return true;
    }
    if let Some(siblings) = dropped.get_annotation(keys::SIBLINGS_ANNOTATION) {
        let digest = compute_id_digest(&ObjectId::from_object(candidate));
        return !siblings.split(',').any(|sibling| sibling == digest);
    }
    // Every version that writes the template digest also records the siblings, if there are any.
    if dropped.get_annotation(keys::TEMPLATE_DIGEST_ANNOTATION).is_some() {
        return true;
    }
    let [candidate_time, dropped_time] =
        [candidate, dropped].map(|object| LiveMetadata::from_object(object).creation_timestamp);
    candidate_time.is_none() || candidate_time > dropped_time
}

fn compute_id_digest(id: &ObjectId) -> String {
    let mut digest = compute_short_digest(format!("{}/{}", id.namespace.as_deref().unwrap_or_default(), id.name));
    digest.truncate(8);
    digest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_daemon_set(name: &str, year: u32) -> Value {
        json!({"apiVersion": "apps/v1", "kind": "DaemonSet",
            "metadata": {"namespace": "install", "name": name, "creationTimestamp": format!("{year}-01-01T00:00:00Z")}})
    }

    #[test]
    fn without_annotations_only_a_newer_daemon_set_is_a_successor() {
        let dropped = build_daemon_set("old", 2026);
        assert!(is_successor(&build_daemon_set("new", 2027), &dropped));
        assert!(!is_successor(&build_daemon_set("unrelated", 2026), &dropped));
    }

    #[test]
    fn the_stored_siblings_take_precedence_over_the_creation_time() {
        let (mut dropped, sibling) = (build_daemon_set("old", 2026), build_daemon_set("sibling", 2027));
        let siblings = format_siblings(&[&dropped, &sibling].map(ObjectId::from_object)).unwrap();
        dropped.set_annotation(keys::SIBLINGS_ANNOTATION, &siblings);
        assert!(!is_successor(&sibling, &dropped));
        assert!(is_successor(&build_daemon_set("restored", 2025), &dropped));
    }
}
