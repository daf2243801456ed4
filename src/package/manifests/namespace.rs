//! Relocates the manifests from their hardcoded source namespace to the install namespace that the admin selects.

use std::collections::BTreeSet;

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::{Value, json};

use super::namespace_references::{NAMESPACE_PLACEHOLDER, NamespaceReferences};
use crate::{
    error::{ErrorLocation, InputError, reject},
    object::{Json, ObjectId, kinds::Resource},
    package::{
        builder::BundleBuilder,
        bundle::sources::is_workload,
        crds,
        findings::{FindingId, Findings},
        packaged_sidecar::{BundleContents, PackagedSidecar, PreviousRelease, get_foreign_namespace},
        strings,
    },
};

pub const SUGGESTED_NAMESPACE_ANNOTATION: &str = "operatorframework.io/suggested-namespace";

/// The namespaces that exist on every OpenShift cluster and that third-party manifests commonly use.
const PLATFORM_NAMESPACES: &str = "default kube-node-lease kube-public kube-system openshift openshift-cluster-csi-drivers \
    openshift-config openshift-config-managed openshift-console openshift-dns openshift-ingress openshift-machine-api \
    openshift-machine-config-operator openshift-marketplace openshift-monitoring openshift-multus openshift-operators \
    openshift-user-workload-monitoring";

fn is_platform_namespace(namespace: &str) -> bool {
    PLATFORM_NAMESPACES.split(' ').any(|name| name == namespace)
}

pub fn relocate_objects(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let is_chart = builder.options.manifests.is_chart();
    if is_chart {
        replace_placeholder_in_names(builder);
    }
    let source_namespace = match &builder.options.source_namespace {
        None if builder.options.is_generated => infer_source_namespace(builder)?,
        requested => requested.clone(),
    };
    if is_chart {
        relocate_from_namespace(builder, NAMESPACE_PLACEHOLDER)?;
    }
    if let Some(source_namespace) = &source_namespace {
        relocate_from_namespace(builder, source_namespace)?;
    }
    let notes = describe_foreign_namespaces(&builder.iter_objects().collect::<Vec<_>>());
    builder.notes.extend(notes);
    Ok(())
}

fn relocate_from_namespace(builder: &mut BundleBuilder<'_>, source_namespace: &str) -> Result<(), InputError> {
    set_suggested_namespace(builder, source_namespace);
    let references = NamespaceReferences::new(source_namespace, builder.iter_objects());
    let mut changed_count = 0;
    for manifest in builder.manifest_files.iter_mut().flat_map(|file| &mut file.manifests) {
        let is_verbatim = manifest.directives.is_verbatim;
        let location = manifest.format_location().replace(NAMESPACE_PLACEHOLDER, "NAMESPACE");
        if relocate_object(&mut manifest.object, &references, is_verbatim, &mut builder.notes)
            .with_location(location)?
        {
            changed_count += 1;
        }
    }
    if changed_count > 0 {
        let source =
            if source_namespace == NAMESPACE_PLACEHOLDER { "the Helm release namespace" } else { source_namespace };
        builder.notes.push(format!(
            "moved {changed_count} objects, or their namespace references, from {source} to the install namespace"
        ));
    }
    Ok(())
}

/// Returns a note for each namespace that is unresolved or that is hardcoded in a workload.
fn describe_foreign_namespaces(objects: &[&Value]) -> Vec<String> {
    let mut notes = Vec::new();
    let mut reported_namespaces = BTreeSet::new();
    for (namespace, message) in find_unresolved_namespaces(objects) {
        notes.push(format!("{message}; to use the install namespace, add --from-namespace {namespace}"));
        reported_namespaces.insert(namespace);
    }
    for workload in objects.iter().filter(|object| is_workload(object)) {
        if let Some(namespace) = get_foreign_namespace(workload.get_namespace())
            && reported_namespaces.insert(namespace.to_owned())
        {
            notes.push(format!(
                "{} {} has the hardcoded namespace {namespace}; to use the install namespace, add --from-namespace {namespace}",
                workload.get_kind(),
                workload.get_name()
            ));
        }
    }
    notes
}

/// Returns the name of the input's only Namespace object, if that namespace contains all namespaced objects and the
/// previous release is not installed in it.
fn infer_source_namespace(builder: &mut BundleBuilder<'_>) -> Result<Option<String>, InputError> {
    let namespaces: Vec<&Value> =
        builder.iter_objects().filter(|object| ObjectId::from_object(object).is_kind("", "Namespace")).collect();
    let [namespace] = namespaces[..] else { return Ok(None) };
    let name = namespace.get_name().to_owned();
    let is_in_namespace = |object: &Value| object.get_namespace() == Some(name.as_str());
    let is_namespaced = |object: &&Value| {
        Resource::find_builtin(object.get_api_version(), object.get_kind())
            .map_or(object.get_namespace().is_some(), |resource| resource.is_namespaced)
    };
    let namespaced_objects: Vec<&Value> = builder.iter_objects().filter(is_namespaced).collect();
    let is_hardcoded = name != NAMESPACE_PLACEHOLDER && get_foreign_namespace(Some(&name)).is_some();
    if !is_hardcoded || namespaced_objects.is_empty() || !namespaced_objects.iter().copied().all(is_in_namespace) {
        return Ok(None);
    }
    if let Some(previous_bundle) = &builder.options.previous_bundle {
        let previous_release = PreviousRelease::from_bundle(previous_bundle).with_location("--previous")?;
        let is_in_input = |previous_object: &Value| {
            let previous_id = ObjectId::from_object(previous_object);
            namespaced_objects.iter().any(|object| ObjectId::from_object(object) == previous_id)
        };
        let is_installed = previous_release
            .objects
            .iter()
            .any(|object| is_in_namespace(object) && (is_workload(object) || is_in_input(object)));
        if is_installed {
            builder.notes.push(format!(
                "did not move the objects in the namespace {name}: the previous release uses that namespace, so moving would duplicate them"
            ));
            return Ok(None);
        }
    }
    Ok(Some(name))
}

/// Replaces [`NAMESPACE_PLACEHOLDER`] with the package name in object names and in references to those names. An object
/// name cannot contain a variable, because RBAC permissions are granted by `resourceNames`.
fn replace_placeholder_in_names(builder: &mut BundleBuilder<'_>) {
    let package_name = builder.get_package_name();
    let affected_names: BTreeSet<String> = builder
        .iter_objects()
        .filter(|object| !is_namespace(object, NAMESPACE_PLACEHOLDER))
        .map(Json::get_name)
        .filter(|name| name.contains(NAMESPACE_PLACEHOLDER))
        .map(str::to_owned)
        .collect();
    if affected_names.is_empty() {
        return;
    }
    for object in builder.iter_objects_mut().filter(|object| !is_namespace(object, NAMESPACE_PLACEHOLDER)) {
        strings::replace_strings(object, &mut |context, text| {
            let is_name_field =
                matches!(context.path, ["metadata" | "roleRef" | "subjects", "name"] | [.., "resourceNames"])
                    || context.label.ends_with("Name");
            let mut replacement: Option<String> = None;
            for name in &affected_names {
                // Outside a name field, the placeholder alone refers to the namespace and not to an object.
                let is_name_reference = if name == NAMESPACE_PLACEHOLDER {
                    is_name_field && text == NAMESPACE_PLACEHOLDER
                } else {
                    text.contains(name)
                };
                if is_name_reference {
                    let new_name = name.replace(NAMESPACE_PLACEHOLDER, &package_name);
                    replacement = Some(replacement.as_deref().unwrap_or(text).replace(name, &new_name));
                }
            }
            replacement
        });
    }
}

fn is_namespace(object: &Value, name: &str) -> bool {
    ObjectId::from_object(object).is_kind("", "Namespace") && object.get_name() == name
}

/// Moves the Namespace object `source_namespace` from the manifests to the CSV's suggested-namespace annotations. The
/// OpenShift console uses them to create the install namespace with the same labels and annotations.
fn set_suggested_namespace(builder: &mut BundleBuilder<'_>, source_namespace: &str) {
    let Some(mut namespace) =
        builder.extract_objects(|manifest| is_namespace(&manifest.object, source_namespace)).pop()
    else {
        return;
    };
    let name = if source_namespace == NAMESPACE_PLACEHOLDER {
        builder.get_package_name()
    } else {
        source_namespace.to_owned()
    };
    strings::replace_strings(&mut namespace, &mut |_, text| Some(text.replace(NAMESPACE_PLACEHOLDER, &name)));
    let template = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": namespace["metadata"]});
    if !is_platform_namespace(&name)
        && builder.csv.get_annotation(SUGGESTED_NAMESPACE_ANNOTATION).is_none_or(|existing| existing == name)
    {
        builder.csv.set_annotation(SUGGESTED_NAMESPACE_ANNOTATION, &name);
        builder.csv.set_annotation(&format!("{SUGGESTED_NAMESPACE_ANNOTATION}-template"), &template.to_string());
        builder.notes.push(format!("converted the Namespace {name} to the CSV's suggested namespace"));
    } else {
        builder.notes.push(format!("omitted the Namespace {name}"));
    }
}

/// Removes `references.namespace` from `metadata.namespace` of `object`, and replaces other references to that
/// namespace with `${DEPLOYER_NAMESPACE}`. Returns whether `object` changed.
fn relocate_object(
    object: &mut Value,
    references: &NamespaceReferences<'_>,
    is_verbatim: bool,
    notes: &mut Vec<String>,
) -> Result<bool, InputError> {
    let source_namespace = references.namespace;
    // The API server creates this Role only in kube-system, so its RoleBindings must remain in kube-system.
    let requires_kube_system =
        object["roleRef"]["name"] == "extension-apiserver-authentication-reader" && source_namespace == "kube-system";
    let should_move = !requires_kube_system && object.get_namespace() == Some(source_namespace);
    if should_move {
        object.remove_path(&["metadata", "namespace"]);
    }
    let id = ObjectId::from_object(object);
    if id.is_secret() {
        decode_secret_references(object, references);
    }
    let mut has_references = false;
    let mut ambiguous_paths = BTreeSet::new();
    strings::replace_strings(object, &mut |context, text| {
        let is_crd_schema =
            id.is_crd() && context.path.starts_with(&["spec", "versions"]) && source_namespace != NAMESPACE_PLACEHOLDER;
        if is_crd_schema || matches!(context.path, ["metadata", "name" | "namespace"]) {
            return None;
        }
        let replacement = references.replace_references(context, text);
        has_references |= replacement.is_some();
        let is_configuration = context.is_argument_or_env() || context.path.first() == Some(&"data");
        if is_configuration && references.has_occurrence(replacement.as_deref().unwrap_or(text)) {
            ambiguous_paths.insert(context.path.join("."));
        }
        replacement
    });
    if has_references && is_verbatim {
        reject!(
            "the object references its namespace, which requires variable substitution; remove the annotation substitute: \"false\""
        );
    }
    if source_namespace == NAMESPACE_PLACEHOLDER
        && object.to_string().to_ascii_lowercase().contains(NAMESPACE_PLACEHOLDER)
    {
        reject!(
            "the chart uses the release namespace in a map key or changes its case; neither can be replaced with a variable"
        );
    }
    for path in ambiguous_paths {
        notes.push(format!(
            "did not replace the string {source_namespace} in {path} of {id}; if the string is a namespace reference, use ${{DEPLOYER_NAMESPACE}}"
        ));
    }
    Ok(should_move || has_references)
}

/// Moves each `data` value of `secret` that references the namespace to `stringData`, because variables are not
/// substituted in base64.
fn decode_secret_references(secret: &mut Value, references: &NamespaceReferences<'_>) {
    let mut decoded_entries = Vec::new();
    for (key, value) in secret["data"].iter_fields() {
        let context = strings::StringContext { path: &["stringData", key], label: key };
        if let Ok(bytes) = BASE64.decode(value.as_text())
            && let Ok(text) = String::from_utf8(bytes)
            && references.replace_references(context, &text).is_some()
        {
            decoded_entries.push((key.clone(), text));
        }
    }
    for (key, text) in decoded_entries {
        secret.remove_path(&["data", &key]);
        if secret["stringData"][&key].is_null() {
            secret.set_path(&["stringData", &key], text);
        }
    }
}

/// Returns each namespace that `objects` use but do not create, or in which they reference an object that is installed
/// in the install namespace instead. Each namespace is paired with a message about the first affected object.
fn find_unresolved_namespaces(objects: &[&Value]) -> Vec<(String, String)> {
    let mut unresolved: Vec<(String, String)> = Vec::new();
    let object_keys: BTreeSet<_> = objects
        .iter()
        .map(|object| (object.get_kind(), get_foreign_namespace(object.get_namespace()), object.get_name()))
        .collect();
    let mut report_namespace = |namespace: &str, message: String| {
        if !unresolved.iter().any(|(reported, _)| reported == namespace) {
            unresolved.push((namespace.to_owned(), message));
        }
    };
    for object in objects {
        let kind = object.get_kind();
        let name = object.get_name();
        let is_namespaced =
            Resource::find_builtin(object.get_api_version(), kind).is_none_or(|resource| resource.is_namespaced);
        if is_namespaced
            && let Some(namespace) = get_foreign_namespace(object.get_namespace())
            && !is_platform_namespace(namespace)
            && !object_keys.contains(&("Namespace", None, namespace))
        {
            let message = format!("{kind} {name} is in the namespace {namespace}, which no manifest creates");
            report_namespace(namespace, message);
        }
        for (referenced_kind, namespace, referenced_name) in find_namespaced_references(object) {
            if object_keys.contains(&(referenced_kind, None, &referenced_name))
                && get_foreign_namespace(Some(&namespace)).is_some()
                && !object_keys.contains(&(referenced_kind, Some(&namespace), &referenced_name))
            {
                let message = format!(
                    "{kind} {name} references the {referenced_kind} {referenced_name} in the namespace {namespace}, \
                     but that {referenced_kind} is created in the install namespace"
                );
                report_namespace(&namespace, message);
            }
        }
    }
    unresolved
}

/// Returns the kind, namespace and name of each ServiceAccount and Service that `object` references with an explicit
/// namespace.
fn find_namespaced_references(object: &Value) -> Vec<(&'static str, String, String)> {
    let spec = &object["spec"];
    let webhooks = object["webhooks"].as_items().iter().chain([&spec["conversion"]["webhook"]]);
    let services = webhooks.map(|webhook| &webhook["clientConfig"]["service"]).chain([&spec["service"]]);
    let service_accounts =
        object["subjects"].as_items().iter().filter(|subject| subject.get_kind() == "ServiceAccount");
    let mut references: Vec<_> = service_accounts
        .map(|service_account| ("ServiceAccount", service_account))
        .chain(services.map(|service| ("Service", service)))
        .filter_map(|(kind, reference)| {
            Some((kind, reference["namespace"].as_str()?.to_owned(), reference["name"].as_text().to_owned()))
        })
        .collect();
    if !ObjectId::from_object(object).is_crd() {
        strings::replace_strings(&mut object.clone(), &mut |_, text| {
            for (offset, _) in text.match_indices(".svc") {
                let host = text[..offset].rsplit(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c)).next();
                if let [namespace, name, ..] = host.unwrap_or_default().rsplit('.').collect::<Vec<_>>()[..] {
                    references.push(("Service", namespace.to_owned(), name.to_owned()));
                }
            }
            None
        });
    }
    references
}

pub fn check_namespaces(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let crds = crds::iter_bundle_crds(sidecar.bundle).map(|(_, crd)| crd);
    let objects: Vec<&Value> = contents.objects.iter().chain(crds).collect();
    for (namespace, message) in find_unresolved_namespaces(&objects) {
        let fix = format!("run package on the original input with --from-namespace {namespace}");
        findings.add_finding(FindingId::Namespace, sidecar.config_map.0, message, fix);
    }
}
