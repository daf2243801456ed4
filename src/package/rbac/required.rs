//! Computes every RBAC permission that the sidecar requires for a bundle.

use std::collections::BTreeSet;

use serde_json::Value;

use super::kinds::KindResolver;
use crate::{
    error::{InputError, reject},
    manifest::Manifest,
    object::{
        Json, ObjectId, RBAC_GROUP,
        kinds::{Resource, is_builtin_group},
        pod,
    },
    package::packaged_sidecar::{
        ADMISSION_POLICY_ANNOTATION, BundleContents, INSTALL_NAMESPACE_PLACEHOLDER, PackagedSidecar,
    },
    plan::{apply::replace, record::inventory::InventoryEntry},
    settings::config_kind::{CONFIG_NAME, ConfigKind},
    targets::{ObjectSelection, Target},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RbacScope {
    Cluster,
    Namespace,
}

/// The derived `Ord` sorts a broader permission before every permission that it covers.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequiredPermission {
    pub scope: RbacScope,
    pub group: String,
    pub resource: String,
    pub name: Option<String>,
    pub verb: &'static str,
}

#[derive(Default)]
struct RequiredPermissions(BTreeSet<RequiredPermission>);

pub fn compute_required_permissions(
    sidecar: &PackagedSidecar<'_>,
    contents: &BundleContents,
) -> Result<BTreeSet<RequiredPermission>, InputError> {
    let resolver = KindResolver::from_sidecar(sidecar, &contents.objects);

    let mut permissions = RequiredPermissions::default();
    permissions.add_base_permissions(sidecar);
    if let Some(config_kind) = &sidecar.flags.apply.config_kind {
        permissions.add_config_permissions(config_kind, contents.renderer.chart_settings.get_secret_name());
    }
    for (manifest, object) in contents.manifests.iter().zip(&contents.objects) {
        let result = resolver
            .resolve_kind(object.get_api_version(), object.get_kind())
            .and_then(|resource| permissions.add_object_permissions(manifest, object, &resource));
        result.map_err(|error| InputError::from_location(manifest.format_location(), error))?;
    }
    for target in &contents.targets {
        permissions.add_target_permissions(target, &resolver.resolve_kind(&target.api_version, &target.kind)?);
    }
    for entry in sidecar.flags.apply.prune_kind.iter().chain(&sidecar.flags.apply.prune_object) {
        permissions.add_prune_permissions(entry, &resolver.resolve_qualified_kind(&entry.kind)?)?;
    }
    Ok(permissions.0)
}

fn get_rbac_scope(resource: &Resource, namespace: Option<&str>) -> RbacScope {
    if resource.is_namespaced && namespace.is_none_or(|namespace| namespace == INSTALL_NAMESPACE_PLACEHOLDER) {
        RbacScope::Namespace
    } else {
        RbacScope::Cluster
    }
}

/// Rejects a `name` that contains a variable, because OLM does not substitute variables in a CSV's RBAC rules.
fn require_literal_name(name: &str) -> Result<&str, InputError> {
    if name.contains('$') || name.contains(INSTALL_NAMESPACE_PLACEHOLDER) {
        reject!(
            "the RBAC rule for this object requires resourceNames, but a name depends on a variable; use a fixed name"
        );
    }
    Ok(name)
}

impl RequiredPermissions {
    fn add_permissions(
        &mut self,
        scope: RbacScope,
        group: &str,
        resource: &str,
        name: Option<&str>,
        verbs: &[&'static str],
    ) {
        let build_permission = |verb: &&'static str| RequiredPermission {
            scope,
            group: group.to_owned(),
            resource: resource.to_owned(),
            name: name.map(str::to_owned),
            verb,
        };
        self.0.extend(verbs.iter().map(build_permission));
    }

    /// Adds the permissions that do not depend on the manifests.
    fn add_base_permissions(&mut self, sidecar: &PackagedSidecar<'_>) {
        let flags = &sidecar.flags.apply;
        let namespaced = RbacScope::Namespace;
        // Not restricted by name: during an upgrade, the sidecar also watches the successor Deployment or pod.
        self.add_permissions(namespaced, "apps", "deployments", None, &["get", "list", "watch"]);
        self.add_permissions(namespaced, "", "pods", None, &["get", "list", "watch"]);
        self.add_permissions(namespaced, "operators.coreos.com", "subscriptions", None, &["list", "watch"]);
        self.add_permissions(namespaced, "", "events", None, &["create"]);
        self.add_permissions(
            namespaced,
            "",
            "serviceaccounts",
            Some(sidecar.get_service_account()),
            &["list", "watch"],
        );
        for name in [flags.record.as_deref()].into_iter().chain(flags.previous_record.as_deref().map(Some)) {
            self.add_permissions(
                namespaced,
                "",
                "configmaps",
                name,
                &["get", "list", "watch", "create", "patch", "delete"],
            );
        }
        for name in flags.cluster_owner.iter().chain(&flags.previous_cluster_owner) {
            self.add_permissions(
                RbacScope::Cluster,
                RBAC_GROUP,
                "clusterroles",
                Some(name),
                &["get", "watch", "patch"],
            );
            // The ClusterRoles that OLM generates distinguish an upgrade in progress from a second installation.
            self.add_permissions(RbacScope::Cluster, RBAC_GROUP, "clusterroles", None, &["list"]);
            self.add_permissions(namespaced, "operators.coreos.com", "clusterserviceversions", None, &["get"]);
        }
        if sidecar.iter_option_values(ADMISSION_POLICY_ANNOTATION).next().is_some() {
            // Not restricted by name: a policy's name depends on the install namespace.
            for resource in ["mutatingadmissionpolicies", "mutatingadmissionpolicybindings"] {
                self.add_permissions(
                    RbacScope::Cluster,
                    "admissionregistration.k8s.io",
                    resource,
                    None,
                    &["get", "list", "create", "patch", "delete"],
                );
            }
        }
        if let Some(role_name) = flags.bundle_role.as_deref() {
            for resource in ["roles", "rolebindings"] {
                self.add_permissions(namespaced, RBAC_GROUP, resource, Some(role_name), &["get", "patch", "delete"]);
            }
        }
    }

    fn add_config_permissions(&mut self, config_kind: &ConfigKind, secret_name: Option<&str>) {
        let namespaced = RbacScope::Namespace;
        let group = &config_kind.group;
        let plural = config_kind.to_resource().plural;
        self.add_permissions(
            namespaced,
            group,
            &plural,
            Some(CONFIG_NAME),
            &["get", "list", "watch", "create", "patch"],
        );
        self.add_permissions(namespaced, group, &format!("{plural}/status"), Some(CONFIG_NAME), &["patch"]);
        if secret_name.is_some() {
            self.add_permissions(namespaced, "", "secrets", secret_name, &["get", "list", "watch"]);
        }
    }

    fn add_prune_permissions(&mut self, entry: &InventoryEntry, resource: &Resource) -> Result<(), InputError> {
        if entry.name.is_none() && resource.plural == "secrets" {
            reject!(
                "--prune-kind {entry} would require permission to read every Secret; use --prune-object {entry}/NAME"
            );
        }
        if entry.name.is_none() && is_builtin_group(resource.get_group()) && !resource.is_namespaced {
            reject!(
                "--prune-kind {entry}: cluster-scoped objects are pruned only by name; use --prune-object {entry}/NAME"
            );
        }
        let scope = if entry.name.is_some() {
            get_rbac_scope(resource, entry.namespace.as_deref())
        } else {
            RbacScope::Namespace
        };
        let verbs = &["get", "list", "patch", "delete"];
        self.add_permissions(scope, resource.get_group(), &resource.plural, entry.name.as_deref(), verbs);
        Ok(())
    }

    fn add_object_permissions(
        &mut self,
        manifest: &Manifest,
        object: &Value,
        resource: &Resource,
    ) -> Result<(), InputError> {
        let id = ObjectId::from_object(object);
        let group = resource.get_group();
        let plural = resource.plural.as_str();
        let scope = get_rbac_scope(resource, object.get_namespace());
        let name =
            if scope == RbacScope::Cluster || id.is_secret() { Some(require_literal_name(&id.name)?) } else { None };
        let watched_name = if id.is_secret() { name } else { None };
        self.add_permissions(scope, group, plural, watched_name, &["list", "watch"]);
        // On OpenShift, changing an object's ownerReferences requires the `delete` permission on the object.
        self.add_permissions(scope, group, plural, name, &["get", "create", "patch", "delete"]);
        let probe_name = manifest.directives.can_replace(&id).then(|| replace::format_probe_name(&id));
        if let Some(probe_name) = probe_name.as_deref() {
            self.add_permissions(scope, group, plural, name.and(Some(probe_name)), &["create", "patch"]);
        }
        if pod::get_template_path(&id).is_some() && !id.is_kind("", "Pod") {
            // The sidecar tests pod admission with a dry run, and reads rejection reasons from the workload's Events.
            let probe_name = replace::format_probe_name(&id);
            self.add_permissions(
                scope,
                "",
                "pods",
                require_literal_name(&id.name).ok().and(Some(&probe_name)),
                &["create", "patch"],
            );
            self.add_permissions(scope, "", "events", None, &["list"]);
        }
        if probe_name.is_some() && id.is_kind("apps", "DaemonSet") && scope == RbacScope::Namespace {
            // A replacement changes the labels and the ownerReferences of the running pods. The second needs `delete`.
            self.add_permissions(scope, "", "pods", None, &["patch", "delete"]);
        }
        self.add_impact_permissions(&id, scope);
        match (group, id.kind.as_str()) {
            (RBAC_GROUP, "Role" | "ClusterRole") => {
                for role in [Some(id.name.as_str()), probe_name.as_deref()].into_iter().flatten() {
                    self.add_permissions(scope, RBAC_GROUP, plural, Some(require_literal_name(role)?), &["escalate"]);
                }
            }
            (RBAC_GROUP, "RoleBinding" | "ClusterRoleBinding") => {
                let role_ref = &object["roleRef"];
                let role_plural = if role_ref.get_kind() == "ClusterRole" { "clusterroles" } else { "roles" };
                let role_name = require_literal_name(role_ref["name"].as_text())?;
                self.add_permissions(scope, RBAC_GROUP, role_plural, Some(role_name), &["bind"]);
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds the reads with which the sidecar evaluates an update of the workload `id`.
    fn add_impact_permissions(&mut self, id: &ObjectId, scope: RbacScope) {
        if id.is_kind("apps", "DaemonSet") {
            self.add_permissions(RbacScope::Cluster, "", "nodes", None, &["list"]);
        }
        if pod::has_rollouts(id) && scope == RbacScope::Namespace {
            // Not restricted by name: a Subscription can add a reference to any ConfigMap.
            self.add_permissions(scope, "", "configmaps", None, &["get"]);
        }
    }

    fn add_target_permissions(&mut self, target: &Target, resource: &Resource) {
        let name = if let ObjectSelection::Name(name) = &target.selection { Some(name.as_str()) } else { None };
        let scope = get_rbac_scope(resource, target.namespace.as_deref());
        self.add_permissions(scope, resource.get_group(), &resource.plural, name, &["get", "list", "watch", "patch"]);
        let probe_id = resource.build_id("", target.get_probe_prefix());
        if pod::has_rollouts(&probe_id) {
            // The sidecar tests pod admission with a dry run, and reads quota failures from the workload's Events.
            let probe_name = replace::format_probe_name(&probe_id);
            self.add_permissions(scope, "", "pods", Some(&probe_name), &["create", "patch"]);
            self.add_permissions(scope, "", "events", None, &["list"]);
        }
        if probe_id.is_kind("apps", "DaemonSet") {
            self.add_permissions(RbacScope::Cluster, "", "nodes", None, &["list"]);
        }
        if resource.is_namespaced && scope == RbacScope::Cluster {
            // The sidecar reads the target's Namespace to determine which tolerations are forbidden there.
            self.add_permissions(
                scope,
                "",
                "namespaces",
                target.resolve_namespace(INSTALL_NAMESPACE_PLACEHOLDER),
                &["get"],
            );
        }
    }
}
