//! Resolves a kind's plural and scope offline, from built-in kinds, `--kind` hints, CRDs and RBAC rules.

use serde_json::Value;

use super::{required::RbacScope, rules};
use crate::{
    error::InputError,
    object::{
        kinds::{Resource, split_kind},
        parse_api_group,
        rbac::{iter_strings, parse_rules},
    },
    package::{
        kind_hint::KindHint,
        packaged_sidecar::{KINDS_ANNOTATION, PackagedSidecar},
    },
};

pub struct KindResolver<'a> {
    pub hints: Vec<KindHint>,
    /// The objects to search for CRDs. Objects of other kinds are ignored.
    pub objects: Vec<&'a Value>,
    pub csv: &'a Value,
}

impl<'a> KindResolver<'a> {
    pub fn from_sidecar(sidecar: &PackagedSidecar<'a>, manifests: &'a [Value]) -> Self {
        Self {
            hints: sidecar.iter_option_values(KINDS_ANNOTATION).filter_map(|hint| hint.parse().ok()).collect(),
            objects: sidecar.bundle.iter_objects().map(|(_, object)| object).chain(manifests).collect(),
            csv: sidecar.bundle.get_csv(),
        }
    }

    /// Resolves a `--prune-kind` value: `KIND` or `KIND.GROUP`, without a version.
    pub fn resolve_qualified_kind(&self, qualified_kind: &str) -> Result<Resource, InputError> {
        let (kind, group) = split_kind(qualified_kind);
        match Resource::find_builtin_by_name(qualified_kind) {
            Some(builtin) => Ok(builtin),
            None => self.resolve_kind(&format!("{}/", group.unwrap_or_default()), kind),
        }
    }

    pub fn resolve_kind(&self, api_version: &str, kind: &str) -> Result<Resource, InputError> {
        let group = parse_api_group(api_version);
        let build_resource = |(plural, is_namespaced)| Resource {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            plural,
            is_namespaced,
        };
        let match_hint =
            |hint: KindHint| (hint.kind == kind && hint.group == group).then_some((hint.plural, hint.is_namespaced));
        Resource::find_builtin(api_version, kind)
            .or_else(|| self.hints.iter().rev().cloned().find_map(match_hint).map(build_resource))
            .or_else(|| self.objects.iter().find_map(|crd| Resource::from_crd(crd, api_version, kind)))
            .or_else(|| {
                WELL_KNOWN_KINDS
                    .split(' ')
                    .filter_map(|hint| hint.parse().ok())
                    .find_map(match_hint)
                    .map(build_resource)
            })
            .or_else(|| self.infer_from_rbac_rules(group, kind).map(build_resource))
            .ok_or_else(|| {
                InputError(format!(
                    "no CRD or RBAC rule in the bundle defines the plural and scope of {kind}.{group}; \
                     pass --kind {kind}.{group}=PLURAL:namespaced (or :cluster) to package"
                ))
            })
    }

    /// Returns the plural of `kind` and whether the kind is namespaced. A rule in `permissions` implies a namespaced
    /// kind. A rule in `clusterPermissions` implies no scope, but a cluster-wide permission by name works for both.
    fn infer_from_rbac_rules(&self, group: &str, kind: &str) -> Option<(String, bool)> {
        let singular = kind.to_lowercase();
        let candidate_plurals = [
            format!("{singular}s"),
            format!("{singular}es"),
            format!("{}ies", singular.trim_end_matches('y')),
            singular,
        ];
        rules::iter_permission_entries(self.csv).find_map(|(scope, entry)| {
            let rules = parse_rules(entry)
                .filter(|rule| iter_strings(rule.api_groups.as_ref()).any(|api_group| api_group == group));
            let mut plurals = rules.flat_map(|rule| rule.resources.unwrap_or_default());
            Some((plurals.find(|plural| candidate_plurals.contains(plural))?, scope == RbacScope::Namespace))
        })
    }
}

/// Kinds of OpenShift, Prometheus and other common add-ons, in the format of `--kind`.
const WELL_KNOWN_KINDS: &str = "\
    SecurityContextConstraints.security.openshift.io=securitycontextconstraints:cluster \
    Route.route.openshift.io=routes:namespaced \
    ImageStream.image.openshift.io=imagestreams:namespaced \
    BuildConfig.build.openshift.io=buildconfigs:namespaced \
    Template.template.openshift.io=templates:namespaced \
    MachineConfig.machineconfiguration.openshift.io=machineconfigs:cluster \
    MachineConfigPool.machineconfiguration.openshift.io=machineconfigpools:cluster \
    KubeletConfig.machineconfiguration.openshift.io=kubeletconfigs:cluster \
    Tuned.tuned.openshift.io=tuneds:namespaced \
    CredentialsRequest.cloudcredential.openshift.io=credentialsrequests:namespaced \
    ConsoleCLIDownload.console.openshift.io=consoleclidownloads:cluster \
    ConsoleLink.console.openshift.io=consolelinks:cluster \
    ConsoleNotification.console.openshift.io=consolenotifications:cluster \
    ConsolePlugin.console.openshift.io=consoleplugins:cluster \
    ConsoleQuickStart.console.openshift.io=consolequickstarts:cluster \
    ConsoleYAMLSample.console.openshift.io=consoleyamlsamples:cluster \
    NetworkAttachmentDefinition.k8s.cni.cncf.io=network-attachment-definitions:namespaced \
    Alertmanager.monitoring.coreos.com=alertmanagers:namespaced \
    AlertmanagerConfig.monitoring.coreos.com=alertmanagerconfigs:namespaced \
    PodMonitor.monitoring.coreos.com=podmonitors:namespaced \
    Probe.monitoring.coreos.com=probes:namespaced \
    Prometheus.monitoring.coreos.com=prometheuses:namespaced \
    PrometheusRule.monitoring.coreos.com=prometheusrules:namespaced \
    ScrapeConfig.monitoring.coreos.com=scrapeconfigs:namespaced \
    ServiceMonitor.monitoring.coreos.com=servicemonitors:namespaced \
    MutatingAdmissionPolicy.admissionregistration.k8s.io=mutatingadmissionpolicies:cluster \
    MutatingAdmissionPolicyBinding.admissionregistration.k8s.io=mutatingadmissionpolicybindings:cluster \
    VolumeSnapshotClass.snapshot.storage.k8s.io=volumesnapshotclasses:cluster \
    VerticalPodAutoscaler.autoscaling.k8s.io=verticalpodautoscalers:namespaced \
    Certificate.cert-manager.io=certificates:namespaced \
    Issuer.cert-manager.io=issuers:namespaced \
    ClusterIssuer.cert-manager.io=clusterissuers:cluster";
