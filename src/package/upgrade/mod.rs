//! The upgrade from the previous release: version, update graph, immutable fields, and pruning of dropped objects.

pub mod dropped;
pub mod graph;
pub mod lifetime;
pub mod release;

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    builder::BundleBuilder,
    findings::{FindingId, Findings},
    packaged_sidecar::{BundleContents, INSTALL_NAMESPACE_PLACEHOLDER, PackagedSidecar, PreviousRelease},
};
use crate::{
    error::InputError,
    object::{Json, ObjectId, keys, kinds::Resource, path::FieldPath},
    render::substitute::expand_slots,
};

/// Fields that the API server rejects changes to, as (kinds, field path, default). The default is the JSON value that
/// is equivalent to omitting the field, or empty if there is no such value.
const IMMUTABLE_FIELDS: &[(&[&str], &str, &str)] = &[
    (&["DaemonSet", "Deployment", "ReplicaSet", "StatefulSet", "Job"], "spec.selector", ""),
    (&["Job"], "spec.template", ""),
    (&["Pod"], "spec", ""),
    (&["StatefulSet"], "spec.serviceName", ""),
    (&["StatefulSet"], "spec.volumeClaimTemplates", ""),
    (&["StatefulSet"], "spec.podManagementPolicy", r#""OrderedReady""#),
    (&["CSIDriver"], "spec.attachRequired", "true"),
    (&["CSIDriver"], "spec.volumeLifecycleModes", r#"["Persistent"]"#),
    (&["StorageClass"], "provisioner", ""),
    (&["StorageClass"], "parameters", "{}"),
    (&["StorageClass"], "reclaimPolicy", r#""Delete""#),
    (&["StorageClass"], "volumeBindingMode", r#""Immediate""#),
    (&["RoleBinding", "ClusterRoleBinding"], "roleRef.kind", ""),
    (&["RoleBinding", "ClusterRoleBinding"], "roleRef.name", ""),
    (&["Service"], "spec.clusterIP", ""),
    (&["Secret"], "type", r#""Opaque""#),
    (&["PriorityClass"], "value", ""),
    (&["PriorityClass"], "preemptionPolicy", r#""PreemptLowerPriority""#),
    (&["RuntimeClass"], "handler", ""),
    (&["IngressClass"], "spec.controller", ""),
    (&["PersistentVolumeClaim"], "spec.accessModes", ""),
    (&["PersistentVolumeClaim"], "spec.storageClassName", ""),
    (&["CustomResourceDefinition"], "spec.scope", ""),
];

/// Returns the `ObjectId` of `object` without API discovery. The default namespace is
/// [`INSTALL_NAMESPACE_PLACEHOLDER`].
pub fn resolve_object_id(object: &Value) -> ObjectId {
    let id = ObjectId::from_object(object);
    let is_namespaced = match Resource::find_builtin(object.get_api_version(), object.get_kind()) {
        Some(resource) => resource.is_namespaced,
        None => {
            !(id.is_scc() || id.intercepts_requests() || (id.is_openshift_rbac() && id.kind.starts_with("Cluster")))
        }
    };
    id.with_default_namespace(is_namespaced, INSTALL_NAMESPACE_PLACEHOLDER)
}

fn find_matching_object<'a>(object: &Value, previous: &'a [Value]) -> Option<&'a Value> {
    previous.iter().find(|candidate| {
        candidate.get_name() == object.get_name() && resolve_object_id(candidate) == resolve_object_id(object)
    })
}

fn find_immutable_changes(before: &Value, after: &Value) -> Vec<&'static str> {
    let data_fields: &[&str] = if before["immutable"] == true { &["data", "stringData", "binaryData"] } else { &[] };
    let kind_fields = IMMUTABLE_FIELDS
        .iter()
        .filter(|(kinds, ..)| kinds.contains(&after.get_kind()))
        .map(|(_, field, default)| (*field, *default));
    let is_changed = |(field, default): &(&str, &str)| {
        let get_value = |object| match field.parse::<FieldPath>().map(|path| path.get_value(object)) {
            Ok(value) if !value.is_null() => value.clone(),
            _ => serde_json::from_str(default).unwrap_or_default(),
        };
        get_value(before) != get_value(after)
    };
    let is_builtin = Resource::find_builtin(after.get_api_version(), after.get_kind()).is_some();
    kind_fields
        .chain(data_fields.iter().map(|field| (*field, "")))
        .filter(|change| is_builtin && is_changed(change))
        .map(|(field, _)| field)
        .collect()
}

/// Adds a note for each immutable field that a setting changes. The sidecar cannot apply such a change.
#[allow(clippy::unnecessary_wraps, reason = "the signature must match `PackagingStep`")]
pub fn report_immutable_settings(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    if builder.chart_settings.definitions.is_empty() {
        return Ok(());
    }
    let mut first_variants: BTreeMap<ObjectId, Value> = BTreeMap::new();
    let mut notes = Vec::new();
    for manifest in builder.iter_manifests() {
        let id = ObjectId::from_object(&manifest.object);
        // A slot differs from the default that replaces it.
        let first_variant = first_variants.entry(id.clone()).or_insert_with(|| {
            let mut object = manifest.object.clone();
            expand_slots(&mut object, &builder.chart_settings.to_default_values()).map_or(Value::Null, |()| object)
        });
        let fields = find_immutable_changes(first_variant, &manifest.object);
        if !fields.is_empty() && !manifest.directives.can_replace(&id) {
            notes.push(format!(
                "a setting changes the immutable {} of {id}, so customers cannot change it once that object exists; add the annotation {}replace: \"true\" to the object in the chart",
                fields.join(", "),
                keys::KEY_PREFIX
            ));
        }
    }
    builder.notes.extend(notes);
    Ok(())
}

/// Returns the objects in `previous` that are not in `current`.
pub fn find_removed_objects<'a>(previous: &'a [Value], current: &[Value]) -> Vec<&'a Value> {
    previous.iter().filter(|candidate| find_matching_object(candidate, current).is_none()).collect()
}

/// Returns the `ObjectId` of `object` for messages, without the install namespace placeholder.
pub fn get_display_id(object: &Value) -> ObjectId {
    let id = ObjectId::from_object(object);
    ObjectId { namespace: id.namespace.clone().filter(|namespace| namespace != INSTALL_NAMESPACE_PLACEHOLDER), ..id }
}

pub fn check_immutable_fields(
    sidecar: &PackagedSidecar<'_>,
    contents: &BundleContents,
    previous: &PreviousRelease<'_>,
    findings: &mut Findings,
) {
    // The first variant of a previous object is its default.
    for (manifest, object) in
        contents.manifests.iter().zip(&contents.objects).filter(|(manifest, _)| manifest.is_in_combination(0))
    {
        let Some(previous_object) = find_matching_object(object, &previous.objects) else { continue };
        let changes = find_immutable_changes(previous_object, object);
        if changes.is_empty() {
            continue;
        }
        let id = get_display_id(object);
        let file = sidecar.config_map.0;
        let description = format!("{id} ({}) changes the immutable {}", manifest.origin, changes.join(", "));
        if manifest.directives.can_replace(&id) {
            findings.notes.push(format!("{description}, and will be replaced"));
        } else if id.has_dependent_data() {
            findings.add_finding(
                FindingId::ImmutableField,
                file,
                description,
                format!("undo the change: a {} is never replaced", id.kind),
            );
        } else {
            let fix = format!("add the annotation {}replace: \"true\", or rename the object", keys::KEY_PREFIX);
            findings.add_finding(
                FindingId::ImmutableField,
                file,
                format!("{description}, so an upgrade would not update the existing object"),
                fix,
            );
        }
    }
}
