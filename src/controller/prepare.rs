//! Reads and validates every input file before the first write.

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::config::{RunConfig, RunMode};
use crate::{
    cluster::{api::Api, connect::connect_to_cluster, kubeconfig::ConnectionOptions},
    error::{InputError, reject},
    flags::{
        ApplyFlags, GlobalFlags,
        files::{build_no_objects_error, read_manifests, read_process_env},
    },
    manifest,
    manifest::files,
    object::{Json, compute_sha256},
    render::Renderer,
    settings::{
        claim::{ClaimHolder, ProcessOrigin},
        deployer::Deployer,
    },
    targets,
    toleration::Alias,
};

/// Hashes every process-local input that affects the applied objects. Two sidecars with the same digest render the
/// same objects.
fn compute_inputs_digest(manifests_digest: &str, flags: &ApplyFlags, renderer: &Renderer) -> String {
    let Renderer { declared_variables, rules, process_env, .. } = renderer;
    let env: Vec<_> =
        process_env.values.iter().filter(|(name, _)| declared_variables.is_from_environment(name)).collect();
    let ApplyFlags { take_over, cluster_owner, .. } = flags;
    let version = env!("CARGO_PKG_VERSION");
    let aliases: Vec<_> = rules.aliases.iter().map(Alias::to_canonical_json).collect();
    let variables = declared_variables.to_canonical_json();
    let mut inputs =
        json!([version, manifests_digest, variables, aliases, rules.ignored, env, take_over, cluster_owner]);
    if let Some(config_kind) = &flags.config_kind {
        inputs.push_item(&[], config_kind.to_string().into());
    }
    compute_sha256(inputs.to_string())
}

pub fn prepare_run(
    flags: &ApplyFlags,
    global_flags: &GlobalFlags,
    mode: RunMode,
) -> Result<(Api, RunConfig), InputError> {
    let targets_file = flags.targets.as_deref().map(files::read_file).transpose()?;
    let (files, manifests_digest) = read_manifests(&flags.render, targets_file.as_ref())?;
    let renderer = flags.render.build_renderer(&files, read_process_env())?;
    let empty_manifest_files = files::find_empty_inputs(&flags.render.manifests, &files.manifests);
    manifest::hook::reject_inapplicable_hooks(&renderer.manifests)?;
    let targets = targets_file.as_ref().map(targets::load_targets).transpose()?.unwrap_or_default();
    if !renderer.has_manifests() && targets.is_empty() {
        return Err(targets_file.map_or_else(
            || build_no_objects_error(&flags.render),
            |file| {
                InputError::from_location(
                    file.name,
                    "the file defines no targets, and the manifests contain no objects",
                )
            },
        ));
    }
    if !renderer.has_manifests() && !flags.render.manifests.is_empty() && flags.prune {
        reject!("{}; --prune would delete every managed object", build_no_objects_error(&flags.render));
    }
    // Defer a connection error, so that an invalid file is reported even if no cluster is configured.
    let api = connect_to_cluster(&ConnectionOptions {
        prefers_in_cluster_config: mode != RunMode::Diff,
        ..global_flags.to_connection_options()
    });
    let namespace = api.as_ref().map_or_default(|api| api.namespace.clone());
    renderer.validate_manifests(&Deployer { namespace, name: flags.deployment.clone(), ..Deployer::default() })?;
    let started_at = Timestamp::now().as_millisecond();
    let process_origin = ProcessOrigin {
        csv: renderer.process_env.values.get("OPERATOR_CONDITION_NAME").cloned(),
        inputs_digest: compute_inputs_digest(&manifests_digest, flags, &renderer),
        pinned_digest: flags.render.manifests_sha256.is_some().then_some(manifests_digest),
        record_name: flags.record.clone(),
        previous_record_name: flags.previous_record.clone(),
        holder: (!mode.is_single_pass()).then(|| ClaimHolder { started_at, ..ClaimHolder::default() }),
    };
    let run_config = RunConfig {
        mode,
        deployment_name: flags.deployment.clone(),
        process_origin,
        renderer,
        config_kind: flags.config_kind.clone(),
        targets,
        take_over_managers: flags.take_over.clone(),
        is_prune_enabled: flags.prune,
        empty_manifest_files,
        prune_entries: flags.prune_kind.iter().chain(&flags.prune_object).cloned().collect(),
        cluster_owner: flags.cluster_owner.clone(),
        previous_cluster_owner: flags.previous_cluster_owner.clone(),
        bundle_role: flags.bundle_role.clone(),
    };
    Ok((api?, run_config))
}
