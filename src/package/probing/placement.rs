//! Limits a setting by where the chart writes it, so that a customer's value cannot change more than the vendor exposed.

use super::sites::Occurrence;
use crate::{
    error::{InputError, reject},
    object::{ObjectId, RBAC_GROUP, pod, resources::is_quantity_path},
    values::{
        restriction::Restriction,
        slot::{Encoding, SLOT_PREFIX},
    },
};

/// The fields of a volume whose types every SCC allows.
const UNPRIVILEGED_VOLUME_FIELDS: [&str; 7] =
    ["name", "configMap", "secret", "emptyDir", "projected", "downwardAPI", "persistentVolumeClaim"];

/// Fails if the bundle's permissions, SCC grants or images would depend on a value that `package` does not know.
pub fn check_placement(Occurrence { site, text_before, .. }: &Occurrence) -> Result<(), InputError> {
    let path: Vec<&str> = site.path.iter().map(String::as_str).collect();
    let id = &site.id;
    let pod_path = pod::get_template_path(id).and_then(|template_path| path.strip_prefix(template_path));
    let is_splice = site.slot.encoding >= Encoding::Splice;
    let subject = match (path.as_slice(), pod_path) {
        _ if id.is_crd() => "a CRD",
        (["metadata", "labels" | "annotations", ..], _) => return Ok(()),
        ([] | ["apiVersion" | "kind" | "metadata"] | ["metadata", "name" | "namespace"], _) => {
            "the identity of an object"
        }
        _ if id.group == RBAC_GROUP || id.grants_access() => "permissions",
        (_, Some(["metadata", "labels" | "annotations", ..])) => return Ok(()),
        ([.., key], _)
            if key.to_ascii_lowercase().ends_with("image") || text_before.to_ascii_lowercase().ends_with("image=") =>
        {
            reject!(
                "it sets an image in {}, which could not be listed in relatedImages; list the allowed values as \
                 PATH=CHOICE,..., or let customers set the image's RELATED_IMAGE variable",
                format_location(id, &path)
            )
        }
        (_, Some(keys)) if keys.contains(&"securityContext") => "a security context, and so the required SCC",
        (_, Some(["spec", "serviceAccountName" | "serviceAccount" | "hostNetwork" | "hostPID" | "hostIPC"])) => {
            "the required SCC"
        }
        (
            _,
            Some(
                []
                | ["spec"]
                | ["spec", "containers" | "initContainers"]
                | ["spec", _, "ports"]
                | ["spec", "volumes", _],
            ),
        ) if is_splice => "the images or the required SCC",
        (["spec"], _) if is_splice && pod::get_template_path(id).is_some() => "the images or the required SCC",
        _ => return Ok(()),
    };
    let hint =
        if is_splice { "expose the values inside it instead" } else { "list the allowed values as PATH=CHOICE,..." };
    reject!("it determines {subject}, in {}; {hint}", format_location(id, &path))
}

fn format_location(id: &ObjectId, path: &[&str]) -> String {
    let object =
        if id.name.contains(SLOT_PREFIX) { format!("a {}", id.kind) } else { format!("{} {}", id.kind, id.name) };
    format!("{} of {object}", path.join("."))
}

/// Returns the restrictions that keep a value from ending the text around its slot. Helm would insert such a value, and
/// so add fields to an embedded document or commands to a script. In a container's `resources`, the
/// restrictions instead exclude what the API server would reject without naming the value.
pub fn list_site_restrictions(occurrence: &Occurrence, encoding: Encoding) -> Vec<Restriction> {
    let Occurrence { site, text_before, text_after } = occurrence;
    let last_key = site.path.last().map_or("", String::as_str);
    if encoding >= Encoding::Splice && last_key == "volumes" {
        return vec![Restriction::OnlyFields(UNPRIVILEGED_VOLUME_FIELDS.map(str::to_owned).into())];
    }
    let path: Vec<&str> = site.path.iter().map(String::as_str).collect();
    if pod::get_template_path(&site.id).is_some() && text_before.is_empty() && text_after.is_empty() {
        if last_key == "resources" {
            return vec![
                Restriction::OnlyFields(["limits", "requests", "claims"].map(str::to_owned).into()),
                Restriction::Quantity,
            ];
        }
        if is_quantity_path(&path) || is_quantity_path(&[path.as_slice(), &["cpu"]].concat()) {
            return vec![Restriction::Quantity];
        }
    }
    let line_before = text_before.rsplit('\n').next().unwrap_or_default();
    let line_after = text_after.split('\n').next().unwrap_or_default();
    // A value that fills whole lines is a part of the document that the vendor has exposed.
    if encoding >= Encoding::YamlBlock(0) || (line_before.trim().is_empty() && line_after.trim().is_empty()) {
        return Vec::new();
    }
    let context = format!("{text_before}{text_after}");
    let is_script = (matches!(last_key, "command" | "args") && context.contains(char::is_whitespace))
        || last_key.rsplit('.').next() == Some("sh")
        || text_before.starts_with("#!");
    let is_in_data = site.id.has_data_keys() && site.path.first().is_some_and(|key| key != "metadata");
    let is_document = is_script || is_in_data || context.contains('\n') || text_before.starts_with(['{', '[']);
    let is_inside = |quote: char| line_before.matches(quote).count() % 2 == 1;

    let mut characters = String::new();
    let mut restrictions = Vec::new();
    if is_document && !matches!(encoding, Encoding::Yaml | Encoding::Quoted | Encoding::Json) {
        characters += "\n\r";
        if is_inside('"') {
            characters += "\"\\";
        } else if is_inside('\'') {
            characters += "'\\";
        } else {
            let is_yaml_value = line_before.ends_with(": ") && !is_script;
            characters += if is_yaml_value { "" } else { "\"\\;<>{}" };
            characters += if line_before.contains(['[', '{']) { ",[]{}" } else { "" };
            characters += if is_script { " \t'&|()*?#~[]" } else { "" };
            restrictions.extend([": ", " #"].map(|text| Restriction::NoSubstring(text.to_owned())));
            restrictions.push(Restriction::NoSuffix(":".to_owned()));
            if line_before.is_empty() || line_before.ends_with([' ', '[']) {
                restrictions.push(Restriction::NoLeadingIndicator);
            }
        }
    }
    if is_script {
        characters += if encoding == Encoding::Yaml { "$`\"'\\;<>&|() " } else { "$`" };
    }
    restrictions.extend(characters.chars().map(|character| Restriction::NoSubstring(character.into())));
    restrictions
}
