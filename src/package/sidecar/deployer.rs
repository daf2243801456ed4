//! Edits the deployer's pod: removes replaced containers, and adds the sidecar and the ConfigMap with its manifests.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    container,
    container::{MOUNT_PATH, get_packaged_targets_path},
};
use crate::{
    error::{InputError, reject},
    flags::ListenAddress,
    object::{Json, ObjectId, keys, pod},
    package::{
        arguments::build_container_args,
        builder::BundleBuilder,
        bundle::{INSTALL_SPEC_PATH, POD_SPEC_PATH, mounts::ManifestMount, sources},
        findings::{FindingId, Findings, REPACKAGE_FIX},
        packaged_sidecar::{BundleContents, PackagedSidecar, RETAINED_CONTAINERS_ANNOTATION, get_foreign_namespace},
        rbac::{rules, subject::ServiceAccountRef},
        scc::{
            constraints::{admits_pod, find_least_privileged_scc},
            grants::collect_scc_grants,
        },
    },
};

pub fn replace_containers(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let mounting_containers: BTreeSet<&str> =
        builder.mounts.iter().flat_map(ManifestMount::iter_other_containers).collect();
    let replaced_names = &builder.options.replaced_containers;
    let is_previous_container = |container: &&Value| {
        mounting_containers.contains(container["name"].as_text())
            || replaced_names.iter().any(|name| container["name"] == *name)
    };
    builder.previous_containers =
        pod::iter_containers(&builder.pod_spec).filter(is_previous_container).cloned().collect();
    for name in replaced_names {
        match container::remove_container(&mut builder.pod_spec, name) {
            Some(_) => builder.notes.push(format!("removed the container {name}")),
            None if builder.get_previous_sidecar().is_object() => {}
            None => {
                let names: Vec<&str> =
                    pod::iter_containers(&builder.pod_spec).map(|container| container["name"].as_text()).collect();
                reject!(
                    "--replace-container {name}: the deployer has no such container; its containers are [{}]",
                    names.join(", ")
                );
            }
        }
    }
    let remaining_names: BTreeSet<String> = mounting_containers
        .into_iter()
        .filter(|container| !replaced_names.iter().any(|name| name == container))
        .map(str::to_owned)
        .collect();
    let is_unconfirmed = |name: &&String| {
        !builder.options.should_retain_containers
            && !builder.iter_option_values(RETAINED_CONTAINERS_ANNOTATION).any(|retained_name| retained_name == *name)
    };
    if let Some(name) = remaining_names.iter().find(is_unconfirmed) {
        reject!(
            "conflicting appliers: the container {name} also mounts the manifests; \
             pass --replace-container {name}, or --keep-container if it does not apply them"
        );
    }
    builder.stored_options.insert(RETAINED_CONTAINERS_ANNOTATION, remaining_names);
    Ok(())
}

pub fn prepare_pod(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    for toleration in &builder.options.deployer_tolerations {
        if container::ensure_toleration(&mut builder.pod_spec, toleration) {
            builder.notes.push(format!("added the toleration {toleration} to the deployer only"));
        }
        builder.arguments.add_flag("ignore-toleration", toleration);
    }
    // Never grant the sidecar's permissions to the `default` ServiceAccount, which every pod in the namespace can use.
    if pod::get_service_account(&builder.pod_spec).is_none()
        && rules::iter_service_account_entries(&builder.csv, "default").next().is_none()
    {
        let service_account = builder.get_deployer_name();
        builder.pod_spec.set_path(&["serviceAccountName"], service_account);
        builder.notes.push(format!("assigned the ServiceAccount {service_account} to the deployer"));
    }
    if let Some(name) =
        builder.iter_objects().find(|object| is_deployer(object, builder.get_deployer_name())).map(Json::get_name)
    {
        reject!("the Deployment {name} in the manifests has the same name as the deployer; rename either Deployment");
    }
    Ok(())
}

fn is_deployer(object: &Value, name: &str) -> bool {
    object.get_name() == name
        && ObjectId::from_object(object).is_kind("apps", "Deployment")
        && get_foreign_namespace(object.get_namespace()).is_none()
}

pub fn add_sidecar(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    builder.manifest_files.retain(|file| !file.manifests.is_empty());
    builder.manifest_files.sort_by(|left, right| left.key.cmp(&right.key));
    let name_prefix =
        builder.get_package_name().to_lowercase().replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    let (mut config_map, digest) = sources::build_config_map(
        &builder.manifest_files,
        &builder.chart_settings,
        builder.targets_file.as_ref(),
        name_prefix.trim_matches('-'),
    )?;
    for (key, list) in builder.stored_options.iter().filter(|(_, list)| !list.is_empty()) {
        config_map.set_annotation(key, &list.iter().cloned().collect::<Vec<_>>().join(","));
    }

    builder.arguments.add_flag("manifests-sha256", digest);
    if builder.iter_manifests().any(|manifest| manifest.combinations.is_none()) {
        builder.arguments.add_flag("manifests", MOUNT_PATH);
    }
    if !builder.chart_settings.definitions.is_empty() {
        builder.arguments.add_flag("settings", format!("{MOUNT_PATH}/{}", sources::SETTINGS_KEY));
    }
    if builder.targets_file.is_some() {
        builder.arguments.add_flag("targets", get_packaged_targets_path());
    }
    let listen_address =
        builder.arguments.get_last_value("listen").map(|address| address.parse::<ListenAddress>()).transpose()?;
    let port = if let Some(address) = &listen_address {
        address.get_port()
    } else {
        let port = container::find_free_port(&builder.pod_spec, &name_prefix);
        builder.arguments.add_flag("listen", format!(":{port}"));
        port
    };
    prevent_host_port_conflict(builder);
    let arguments = build_container_args(&builder.arguments, builder.get_deployer_name())?;
    let env: Vec<_> = builder.env.values().collect();
    let context = container::build_security_context(&builder.pod_spec);
    let mut sidecar = container::build_sidecar(&builder.sidecar_image, &arguments, &env, port, &context);
    let default_manifests = builder.iter_manifests().filter(|manifest| manifest.is_in_combination(0));
    let mut sizes: Vec<usize> = default_manifests.map(|manifest| manifest.object.to_string().len()).collect();
    // The settings file is parsed without an intermediate `Value`, so a tenth of its size has the same cost.
    sizes.push(config_map["data"][sources::SETTINGS_KEY].as_text().len() / 10);
    let required_mib = container::compute_memory_request_mib(&sizes);
    sidecar.set_path(
        &["resources"],
        container::compute_resources(&builder.get_previous_sidecar()["resources"], required_mib),
    );
    container::insert_sidecar(&mut builder.pod_spec, sidecar, config_map.get_name());
    for mount in &builder.mounts {
        container::remove_unused_volume(&mut builder.pod_spec, &mount.volume_name);
    }
    builder.notes.push(format!(
        "added the container {} to the Deployment {}",
        keys::PROGRAM_NAME,
        builder.get_deployer_name()
    ));
    builder.assemble_csv()?;

    // Remove the original manifests ConfigMap only if it is unreferenced: a retained container may still mount it.
    let install_spec_json = builder.csv.get_path(&INSTALL_SPEC_PATH).to_string();
    for mount in &builder.mounts {
        let name = &mount.config_map_name;
        if install_spec_json.contains(&json!(name).to_string()) {
            continue;
        }
        if let Some(id) = builder.output.find_config_map(name).map(|(_, object)| ObjectId::from_object(object)) {
            builder.output.remove_object(&id)?;
            builder.notes.push(format!("removed the ConfigMap {name}"));
        }
    }
    builder.notes.push(format!("wrote the manifests to {}", builder.output.upsert_object(config_map)?));
    Ok(())
}

/// With `hostNetwork: true`, a new pod cannot start on a node where the old pod still binds the sidecar's port.
fn prevent_host_port_conflict(builder: &mut BundleBuilder<'_>) {
    let has_other_ports =
        container::iter_other_containers(&builder.pod_spec).any(|container| !container["ports"].as_items().is_empty());
    if builder.pod_spec["hostNetwork"] == true && !has_other_ports {
        builder.set_recreate_strategy("the sidecar's port is a host port");
    }
}

/// Runs the checks that do not require rendered manifests.
pub fn check_sidecar_config(sidecar: &PackagedSidecar<'_>, findings: &mut Findings) {
    let csv_file = sidecar.bundle.csv_file.as_str();
    let flags = &sidecar.flags.apply;
    let name = sidecar.deployment["name"].as_text();
    if flags.deployment != name {
        findings.add_finding(
            FindingId::Sidecar,
            csv_file,
            format!("the sidecar has --deployment {}, but runs in {name}", flags.deployment),
            REPACKAGE_FIX,
        );
    }
    if let Err(error) = flags.render.check_digest(&sidecar.compute_digest()) {
        findings.add_finding(
            FindingId::StaleDigest,
            sidecar.config_map.0,
            format!("stale digest: {error}"),
            REPACKAGE_FIX,
        );
    }
    if sidecar.deployment.get_path(&POD_SPEC_PATH)["automountServiceAccountToken"] == false {
        let message =
            "the deployer's pod has no ServiceAccount token, so the sidecar cannot authenticate to the API server";
        findings.add_finding(FindingId::Sidecar, csv_file, message, "remove automountServiceAccountToken: false");
    }
    for container in sidecar.mounts.iter().flat_map(ManifestMount::iter_other_containers).collect::<BTreeSet<_>>() {
        if sidecar.iter_option_values(RETAINED_CONTAINERS_ANNOTATION).any(|retained_name| retained_name == container) {
            findings.notes.push(format!(
                "container {container} also mounts manifests, and was retained by --keep-container; \
                 it must not apply them"
            ));
        } else {
            let message = format!("conflicting appliers: container {container} also mounts manifests");
            let fix = format!(
                "package with --replace-container {container}, or with --keep-container if it does not apply them"
            );
            findings.add_finding(FindingId::TwoAppliers, csv_file, message, fix);
        }
    }
}

pub fn check_deployer_conflicts(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let csv_file = sidecar.bundle.csv_file.as_str();
    let name = sidecar.deployment["name"].as_text();
    if contents.objects.iter().any(|object| is_deployer(object, name)) {
        let message = format!("conflicting appliers: the Deployment {name} is in the CSV and in the manifests");
        findings.add_finding(FindingId::TwoAppliers, csv_file, message, "rename either Deployment");
    }
    let template = &sidecar.deployment["spec"]["template"];
    let mut template_without_sidecar = template.clone();
    let sidecar_container = template_without_sidecar
        .get_mut("spec")
        .and_then(|spec| container::remove_container(spec, keys::PROGRAM_NAME))
        .unwrap_or_default();
    let grants = collect_scc_grants(sidecar, contents);
    let mut sccs = grants
        .iter_usable_sccs(ServiceAccountRef { namespace: None, name: sidecar.get_service_account() })
        .chain(find_least_privileged_scc(&template_without_sidecar));
    let has_operator = container::iter_other_containers(&template["spec"]).next().is_some();
    if let Some(scc) =
        sccs.find(|scc| has_operator && admits_pod(scc, &template_without_sidecar) && !admits_pod(scc, template))
    {
        let message = format!("the SCC {} admits the pod of {name}, but not with the sidecar in it", scc.get_name());
        findings.add_finding(FindingId::SidecarBlocksPod, csv_file, message, REPACKAGE_FIX);
    }
    if container::runs_as_root(&template["spec"]) && sidecar_container["securityContext"]["runAsNonRoot"] == true {
        let message = format!("the pod of {name} runs as user 0, so a sidecar with runAsNonRoot never starts");
        findings.add_finding(FindingId::SidecarBlocksPod, csv_file, message, REPACKAGE_FIX);
    }
}
