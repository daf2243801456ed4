//! A bundle's targets: grants the permission to write admission policies, and validates each target against the CRDs.

use serde_json::Value;

use crate::{
    error::{InputError, reject},
    object::{Json, ObjectId, parse_api_group, path::PathSegment},
    package::{
        builder::BundleBuilder,
        bundle::crd::CrdSpec,
        crds,
        crds::platform,
        findings::{FindingId, Findings},
        packaged_sidecar::{ADMISSION_POLICY_ANNOTATION, BundleContents, PackagedSidecar},
    },
    targets,
    targets::{Target, location::ListSelector, policy::Policy},
};

/// The permission to write admission policies allows mutating any object. It is therefore granted only with
/// `--admission-policy`, and only if a policy supports at least one target.
pub fn allow_admission_policies(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    if !builder.options.allows_admission_policy {
        return Ok(());
    }
    let targets = builder.targets_file.as_ref().map(targets::load_targets).transpose()?.unwrap_or_default();
    if !targets.iter().any(Policy::supports_target) {
        reject!(
            "--admission-policy: no target is a workload's pod spec, the only target type that policies support; check -- --targets FILE"
        );
    }
    builder.stored_options.entry(ADMISSION_POLICY_ANNOTATION).or_default().insert("true".to_owned());
    builder
        .notes
        .push("the sidecar may write admission policies, which is equivalent to cluster-admin permissions".to_owned());
    Ok(())
}

pub fn check_targets(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let manifest_crds = contents.objects.iter().filter(|object| ObjectId::from_object(object).is_crd());
    let crds: Vec<CrdSpec> = crds::iter_bundle_crds(sidecar.bundle)
        .map(|(_, crd)| crd)
        .chain(manifest_crds)
        .filter_map(|crd| CrdSpec::from_crd(crd).ok())
        .collect();
    for (index, target) in contents.targets.iter().enumerate() {
        if let Some(mismatch) = find_crd_mismatch(target, &crds) {
            let message = format!("target {}, {} {}: {mismatch}", index + 1, target.kind, target.selection);
            findings.add_finding(
                FindingId::Target,
                sidecar.config_map.0,
                message,
                "fix the targets file, and run package again",
            );
        }
    }
}

fn find_crd_mismatch(target: &Target, crds: &[CrdSpec]) -> Option<String> {
    let group = parse_api_group(&target.api_version);
    let group_crds: Vec<&CrdSpec> = crds.iter().filter(|crd| crd.group == group).collect();
    let Some(crd) = group_crds.iter().find(|crd| crd.names.kind == target.kind) else {
        // The kind may be defined by a platform CRD, which the bundle omits.
        if platform::has_platform_crds(group) {
            return None;
        }
        let kinds: Vec<&str> = group_crds.iter().map(|crd| crd.names.kind.as_str()).collect();
        if kinds.is_empty() {
            return None;
        }
        return Some(format!("the bundle's kinds of {group} are {}", kinds.join(", ")));
    };
    let Some(version) =
        crd.iter_served_versions().find(|version| target.api_version == format!("{group}/{}", version.name))
    else {
        let served: Vec<&str> = crd.iter_served_versions().map(|version| version.name.as_str()).collect();
        return Some(format!("its CRD serves {}, not {}", served.join(" and "), target.api_version));
    };
    let ListSelector::Field(pattern) = &target.location else { return None };
    let schema = version.get_schema();
    if !schema.is_object() || has_list(schema, &pattern.iter_segments().collect::<Vec<_>>()) {
        return None;
    }
    Some(
        "its CRD's schema has no list at that field, so the API server would prune or reject the tolerations"
            .to_owned(),
    )
}

/// Whether `schema` allows a list at `path`. A `None` segment is a wildcard for every list item or map value.
fn has_list(schema: &Value, path: &[Option<&PathSegment>]) -> bool {
    let Some((segment, remaining_path)) = path.split_first() else {
        return schema["type"].is_null() || (schema["type"] == "array" && schema["items"]["type"] != "string");
    };
    let child_schemas: Vec<&Value> = match segment {
        Some(PathSegment::Key(key)) => vec![&schema["properties"][key], &schema["additionalProperties"]],
        Some(PathSegment::Index(_)) => vec![&schema["items"]],
        None => schema["properties"]
            .iter_fields()
            .map(|(_, field)| field)
            .chain([&schema["items"], &schema["additionalProperties"]])
            .collect(),
    };
    let mut defined_schemas = child_schemas.into_iter().filter(|child| child.is_object()).peekable();
    if defined_schemas.peek().is_none() {
        return schema["x-kubernetes-preserve-unknown-fields"] == true || schema["additionalProperties"] == true;
    }
    defined_schemas.any(|child| has_list(child, remaining_path))
}
