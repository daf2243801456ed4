//! Omits Helm hooks, and translates Helm annotations to the sidecar's annotations, because OLM does not run Helm.

use serde_json::Value;

use crate::{
    error::{InputError, reject},
    manifest::{
        Manifest,
        directives::Directives,
        hook::{HOOK_ANNOTATION, Hook},
    },
    object::{Json, ObjectId, keys},
    package::{
        builder::BundleBuilder,
        findings::{FindingId, Findings},
        packaged_sidecar::{BundleContents, PackagedSidecar},
    },
};

/// Returns whether `object` is a Helm hook, other than an install or upgrade hook listed in `retained_hooks`.
pub fn is_omitted_hook(object: &Value, retained_hooks: &[String]) -> bool {
    let Some(hook) = Hook::from_object(object) else { return false };
    let is_retained = hook.runs_at_install_or_upgrade() && retained_hooks.iter().any(|name| name == object.get_name());
    !is_retained
}

pub fn omit_hooks(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let retained_hooks = &builder.options.retained_hooks;
    for name in retained_hooks {
        let mut hooks =
            builder.iter_objects().filter(|object| object.get_name() == name).filter_map(Hook::from_object).peekable();
        match hooks.peek().copied() {
            Some(Hook(events)) if !hooks.any(Hook::runs_at_install_or_upgrade) => {
                reject!(
                    "--keep-hook {name}: {name} is a {events} hook, and only install and upgrade hooks can be retained"
                )
            }
            // Accept a non-hook object with this name: a previous `package` run may have removed its hook annotations.
            None if !builder.iter_objects().any(|object| object.get_name() == name) => {
                reject!("--keep-hook {name}: the input has no hook of that name")
            }
            _ => {}
        }
    }
    for file in &mut builder.manifest_files {
        for Manifest { object, .. } in
            file.manifests.extract_if(.., |manifest| is_omitted_hook(&manifest.object, retained_hooks))
        {
            let Some(hook) = Hook::from_object(&object) else { continue };
            let name = object.get_name();
            let hint = if hook.runs_at_install_or_upgrade() {
                format!("; pass --keep-hook {name} to retain it")
            } else {
                String::new()
            };
            builder.notes.push(format!("omitted the {} hook {} {name}{hint}", hook.0, object.get_kind()));
        }
        for manifest in &mut file.manifests {
            translate_helm_annotations(manifest, &mut builder.notes)?;
        }
    }
    Ok(())
}

fn translate_helm_annotations(manifest: &mut Manifest, notes: &mut Vec<String>) -> Result<(), InputError> {
    let object = &mut manifest.object;
    let mut directives = Vec::new();
    if let Some(Hook(events)) = Hook::from_object(object) {
        notes.push(format!(
            "retained the {events} hook {} {} as a regular object",
            object.get_kind(),
            object.get_name()
        ));
        if let Some(annotations) = object.get_path_mut(&["metadata", "annotations"]).and_then(Value::as_object_mut) {
            annotations.retain(|key, _| !key.starts_with(HOOK_ANNOTATION));
        }
        // The pod spec of a Job or Pod is immutable, so the sidecar must recreate the object, as Helm does.
        if ObjectId::from_object(object).is_job_or_pod() {
            directives.push("replace");
        }
    }
    if object.get_annotation("helm.sh/resource-policy") == Some("keep") {
        directives.push("keep");
    }
    for directive in directives {
        let key = format!("{}{directive}", keys::KEY_PREFIX);
        if manifest.object.get_annotation(&key).is_none() {
            manifest.object.set_annotation(&key, "true");
            manifest.directives = Directives::from_manifest(&manifest.object)?;
        }
    }
    Ok(())
}

pub fn check_helm_hooks(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let (config_map_file, _) = sidecar.config_map;
    let rendered_objects = contents.objects.iter().map(|object| (config_map_file, object));
    for (file, object) in rendered_objects.chain(sidecar.bundle.iter_objects()) {
        if let Some(Hook(events)) = Hook::from_object(object) {
            let message = format!(
                "{} {} is a Helm {events} hook, but neither OLM nor the sidecar supports hooks",
                object.get_kind(),
                object.get_name()
            );
            let fix = if file == config_map_file {
                "run package again, which omits the hook unless it is listed in --keep-hook"
            } else {
                "remove the object or its helm.sh/hook annotation"
            };
            findings.add_finding(FindingId::HelmHook, file, message, fix);
        }
    }
}
