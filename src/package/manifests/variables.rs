//! Determines which `$NAME` references in the manifests the sidecar substitutes, and the source of each value.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::envsubst_script;
use crate::{
    error::InputError,
    object::{Json, ObjectId, edit_strings, pod},
    package::{
        builder::BundleBuilder,
        bundle::sources,
        findings::{FindingId, Findings},
        images,
        packaged_sidecar::{BundleContents, PackagedSidecar},
    },
    render::{references, references::TextSegment, substitute},
    settings::{RELATED_IMAGE_PREFIX, arguments::escape_dollar_signs},
};

/// Removes the `ownerReferences` that contain variables. A script used them to reference short-lived OLM objects, and
/// the sidecar sets the correct owners itself.
#[allow(clippy::unnecessary_wraps, reason = "the signature must match `PackagingStep`")]
pub fn remove_templated_owner_references(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let has_variable = |owner: &Value| {
        owner.iter_fields().any(|(_, value)| references::iter_variable_names(value.as_text()).next().is_some())
    };
    for object in sources::iter_templated_objects_mut(&mut builder.manifest_files) {
        let (removed_owners, retained_owners): (Vec<_>, Vec<_>) =
            object.get_metadata("ownerReferences").as_items().iter().cloned().partition(has_variable);
        if removed_owners.is_empty() {
            continue;
        }
        for owner in &removed_owners {
            builder.notes.push(format!(
                "removed the ownerReference from {} to a {}: the reference contains variables",
                ObjectId::from_object(object),
                owner.get_kind()
            ));
        }
        if retained_owners.is_empty() {
            object.remove_path(&["metadata", "ownerReferences"]);
        } else {
            object.set_path(&["metadata", "ownerReferences"], retained_owners);
        }
    }
    Ok(())
}

/// Escapes the undeclared references in Helm or kustomize output that the sidecar would otherwise substitute or reject.
/// A reference such as `$HOME` in a chart is intended for the process in the container.
pub fn escape_foreign_variables(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let options = builder.options;
    if !options.manifests.is_rendered() {
        return Ok(());
    }
    let declared_variables = builder.get_declared_variables()?;
    let is_declared = |name: &str| {
        options.env.iter().any(|(env_name, _)| env_name == name)
            || options.related_images.iter().any(|(entry_name, _)| images::format_variable_name(entry_name) == name)
            || (declared_variables.contains(name) && !name.starts_with(RELATED_IMAGE_PREFIX))
    };
    let names_in_overrides: BTreeSet<&str> =
        options.chart_value_overrides.iter().flat_map(|setting| references::iter_variable_names(setting)).collect();
    for name in names_in_overrides {
        if !is_declared(name) && !name.starts_with(RELATED_IMAGE_PREFIX) && !name.contains(char::is_lowercase) {
            builder.notes.push(format!(
                "${name} in a --set value is not substituted; to declare it as a variable, add --env {name}=DEFAULT"
            ));
        }
    }
    for object in sources::iter_templated_objects_mut(&mut builder.manifest_files) {
        let id = ObjectId::from_object(object);
        edit_strings(object, &mut |path, text| {
            // A variable in an `image` field is always intended for substitution, so it is not escaped.
            if !text.contains('$') || id.is_crd() || path.last() == Some(&"image") {
                return None;
            }
            let segments = references::split_segments(text);
            let requires_escaping = |name: &str| {
                name.starts_with(RELATED_IMAGE_PREFIX)
                    || substitute::is_rejected_if_undeclared(name, segments.len() == 1, path, &id)
            };
            let mut escaped_text = String::new();
            for segment in &segments {
                match segment {
                    TextSegment::Reference(reference) => {
                        if !reference.is_escaped && !is_declared(reference.name) && requires_escaping(reference.name) {
                            escaped_text.push('$');
                        }
                        escaped_text.push_str(reference.source_text);
                    }
                    TextSegment::Text(literal) => escaped_text.push_str(literal),
                }
            }
            Some(escaped_text)
        });
    }
    Ok(())
}

/// Declares the variables from `--env` and the variables that the previous container's script substituted. Copies the
/// `env` entry of each variable to the sidecar container, because a `valueFrom` is resolved only inside the pod.
pub fn declare_variables(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let previous_env = builder.get_previous_sidecar()["env"].as_items();
    for entry in previous_env {
        let name = entry["name"].as_text();
        if !name.starts_with(RELATED_IMAGE_PREFIX) {
            builder.env.insert(name.to_owned(), entry.clone());
        }
    }
    let declared_variables = builder.get_declared_variables()?;
    let referenced_names = sources::collect_variable_names(
        sources::iter_templated_objects_mut(&mut builder.manifest_files).map(|object| &*object),
    );
    let requested_variables: Vec<(String, String)> = builder
        .options
        .related_images
        .iter()
        .map(|(entry_name, image)| (images::format_variable_name(entry_name), image.clone()))
        .filter(|(name, _)| referenced_names.contains(name))
        .chain(builder.options.env.clone())
        .collect();
    for (name, value) in &requested_variables {
        if !declared_variables.is_from_environment(name) {
            builder.arguments.add_flag("var", name);
        }
        if !referenced_names.contains(name) {
            builder.notes.push(format!("declared the variable {name}, but no manifest references ${{{name}}}"));
        }
        builder.env.insert(name.clone(), json!({"name": name, "value": escape_dollar_signs(value)}));
    }
    for name in referenced_names {
        if requested_variables.iter().any(|(requested_name, _)| *requested_name == name) {
            continue;
        }
        if declared_variables.contains(&name) {
            let pod_env =
                pod::iter_containers(builder.get_original_pod_spec()).flat_map(|container| container["env"].as_items());
            if declared_variables.is_from_environment(&name)
                && let Some(entry) = previous_env.iter().chain(pod_env).find(|entry| entry["name"] == name)
            {
                builder.env.insert(name, entry.clone());
            }
        } else if let Some(entry) =
            builder.previous_containers.iter().find_map(|container| container["env"].find_named_item(&name))
        {
            let flag =
                if envsubst_script::is_json_substitution(entry, &builder.manifest_files) { "json-var" } else { "var" };
            builder.arguments.add_flag(flag, &name);
            builder.notes.push(format!("added --{flag} {name}, because the previous container's env defines {name}"));
            builder.env.insert(name, entry.clone());
        } else if let Some(note) = envsubst_script::check_undeclared_variable(
            &name,
            &builder.previous_containers,
            &builder.non_manifest_files,
        )? {
            builder.notes.push(note);
        }
    }
    Ok(())
}

pub fn check_variables(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let BundleContents { renderer, manifests, deployer, .. } = contents;
    let templated_manifests = manifests.iter().filter(|manifest| !manifest.directives.is_verbatim);
    for name in sources::collect_variable_names(templated_manifests.map(|manifest| &manifest.object)) {
        if renderer.declared_variables.is_from_environment(&name) && deployer.find_env_entry(&name).is_none() {
            let message = format!(
                "the manifests do not render: the variable {name} has no value unless the Subscription sets it"
            );
            let fix = format!("run package with --env {name}=DEFAULT");
            findings.add_finding(FindingId::Render, &sidecar.bundle.csv_file, message, fix);
        }
    }
}
