//! The CRDs that OpenShift itself installs. A bundle omits them: OLM v0 would overwrite the cluster's copy, and
//! OLM v1 would reject the bundle.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::retained;
use crate::{
    error::{InputError, reject},
    object::{Json, ObjectId, parse_api_group},
    package::{
        builder::BundleBuilder,
        bundle::{Bundle, crd::CrdSpec},
        crds,
        findings::{FindingId, Findings},
        kind_hint::KindHint,
        packaged_sidecar,
        packaged_sidecar::{BundleContents, KINDS_ANNOTATION, PackagedSidecar, RETAINED_CRDS_ANNOTATION},
    },
};

/// API groups in which OpenShift installs every CRD.
///
/// This list and [`SHARED_GROUPS`] follow the December 2026 manifests of openshift/api, both OLMs, and the cluster
/// operators for monitoring, snapshots, storage, network, ingress, machines, autoscaling, bare metal, node tuning,
/// cloud credentials and storage migration. They omit other projects' groups that OpenShift installs only on request
/// or in a preview feature set, such as MetalLB's `frrk8s.metallb.io`.
const PLATFORM_GROUPS: &str = "\
    apiextensions.openshift.io apiserver.openshift.io authorization.openshift.io cloud.network.openshift.io \
    cloudcredential.openshift.io config.openshift.io console.openshift.io controlplane.operator.openshift.io \
    etcd.openshift.io helm.openshift.io imageregistry.operator.openshift.io ingress.operator.openshift.io \
    insights.openshift.io machine.openshift.io machineconfiguration.openshift.io monitoring.openshift.io \
    network.openshift.io network.operator.openshift.io performance.openshift.io pki.openshift.io quota.openshift.io \
    route.openshift.io samples.operator.openshift.io security.internal.openshift.io security.openshift.io \
    tuned.openshift.io \
    gateway.networking.k8s.io groupsnapshot.storage.k8s.io k8s.ovn.org metal3.io migration.k8s.io \
    olm.operatorframework.io operators.coreos.com populator.storage.k8s.io snapshot.storage.k8s.io \
    whereabouts.cni.cncf.io";

/// API groups in which optional operators or upstream projects also define CRDs. Each entry lists the plurals of the
/// CRDs that OpenShift installs.
const SHARED_GROUPS: [(&str, &str); 6] = [
    ("autoscaling.openshift.io", "clusterautoscalers machineautoscalers"),
    ("ipam.cluster.x-k8s.io", "ipaddressclaims ipaddresses"),
    ("k8s.cni.cncf.io", "ipamclaims multi-networkpolicies network-attachment-definitions"),
    (
        "monitoring.coreos.com",
        "alertmanagerconfigs alertmanagers podmonitors probes prometheuses prometheusrules servicemonitors thanosrulers",
    ),
    (
        "operator.openshift.io",
        "authentications cloudcredentials clusterapis clustercsidrivers clusterversionoperators configs consoles \
         csisnapshotcontrollers dnses etcdbackuppolicies etcdbackups etcds imagecontentsourcepolicies \
         ingresscontrollers ingresses insightsoperators kubeapiservers kubecontrollermanagers kubeschedulers \
         kubestorageversionmigrators machineconfigurations networks olms openshiftapiservers \
         openshiftcontrollermanagers servicecas storages",
    ),
    ("policy.networking.k8s.io", "adminnetworkpolicies baselineadminnetworkpolicies"),
];

fn has_item(list: &str, item: &str) -> bool {
    list.split(' ').any(|candidate| candidate == item)
}

/// Whether OpenShift installs any CRD of `group`.
pub fn has_platform_crds(group: &str) -> bool {
    has_item(PLATFORM_GROUPS, group) || SHARED_GROUPS.iter().any(|(shared_group, _)| *shared_group == group)
}

fn is_platform_crd(object: &Value) -> bool {
    let Some((plural, group)) = object.get_name().split_once('.') else { return false };
    let is_listed = has_item(PLATFORM_GROUPS, group)
        || SHARED_GROUPS.iter().any(|(shared_group, plurals)| *shared_group == group && has_item(plurals, plural));
    is_listed && ObjectId::from_object(object).is_crd()
}

/// Returns the stored `--keep-crd` names of every sidecar in `bundle`, because all sidecars share the bundle's CRDs.
fn get_stored_retained_names(bundle: &Bundle) -> BTreeSet<String> {
    bundle
        .iter_objects()
        .flat_map(|(_, object)| packaged_sidecar::iter_option_values(object, RETAINED_CRDS_ANNOTATION))
        .map(str::to_owned)
        .collect()
}

/// Validates and stores `--keep-crd`. Returns the new names and the names stored by previous `package` runs.
pub fn store_retained_names(builder: &mut BundleBuilder<'_>) -> Result<BTreeSet<String>, InputError> {
    let mut names = get_stored_retained_names(&builder.output);
    for name in &builder.options.retained_crds {
        let is_in_manifests =
            builder.iter_objects().any(|object| ObjectId::from_object(object).is_crd() && object.get_name() == name);
        if !is_in_manifests && crds::find_crd(&builder.output, name).is_none() {
            reject!("--keep-crd {name}: the input has no CRD of that name; a CRD's name is PLURAL.GROUP");
        }
        builder.stored_options.entry(RETAINED_CRDS_ANNOTATION).or_default().insert(name.clone());
        names.insert(name.clone());
    }
    Ok(names)
}

/// Removes each platform CRD that is not in `keep_crd_names` from the manifests, the bundle and the CSV.
/// Returns the names of the removed CRDs.
pub fn omit_crds(
    builder: &mut BundleBuilder<'_>,
    keep_crd_names: &BTreeSet<String>,
) -> Result<Vec<String>, InputError> {
    let is_omitted = |object: &Value| is_platform_crd(object) && !keep_crd_names.contains(object.get_name());
    let mut omitted = BTreeMap::new();
    for (_, crd) in builder.output.iter_objects().filter(|(_, object)| is_omitted(object)) {
        omitted.insert(crd.get_name().to_owned(), crd.clone());
    }
    for crd in builder.extract_objects(|manifest| is_omitted(&manifest.object)) {
        omitted.insert(crd.get_name().to_owned(), crd);
    }
    for crd in omitted.values() {
        crds::remove_crd_from_bundle(builder, &ObjectId::from_object(crd))?;
        remove_examples(&mut builder.csv, crd);
        store_kind_hint(builder, crd);
    }
    Ok(omitted.into_keys().collect())
}

/// Adds a note for each of `omitted_names`, unless the bundle retains that CRD for an upgrade.
pub fn report_omitted_crds(builder: &mut BundleBuilder<'_>, omitted_names: &[String]) {
    for name in omitted_names {
        if !retained::is_retained(&builder.csv, name) {
            builder
                .notes
                .push(format!("omitted the platform CRD {name}: OpenShift installs it; pass --keep-crd to include it"));
        }
    }
}

/// OLM's validator rejects an `alm-examples` entry of a kind that the CSV does not own.
fn remove_examples(csv: &mut Value, crd: &Value) {
    let text = csv.get_annotation("alm-examples").unwrap_or_default();
    let Ok(mut examples) = serde_json::from_str::<Vec<Value>>(text) else { return };
    let example_count = examples.len();
    let Ok(spec) = CrdSpec::from_crd(crd) else { return };
    examples.retain(|example| {
        spec.group != parse_api_group(example.get_api_version()) || spec.names.kind != example.get_kind()
    });
    if examples.len() < example_count {
        csv.set_annotation("alm-examples", &format!("{:#}", Value::Array(examples)));
    }
}

/// Stores the plural and scope of `crd` as `--kind` would: the RBAC rules for its custom resources need both.
fn store_kind_hint(builder: &mut BundleBuilder<'_>, crd: &Value) {
    let Some(hint) = KindHint::from_crd(crd) else { return };
    let prefix = format!("{}=", hint.format_qualified_kind());
    if !builder.iter_option_values(KINDS_ANNOTATION).any(|stored_hint| stored_hint.starts_with(&prefix)) {
        builder.stored_options.entry(KINDS_ANNOTATION).or_default().insert(hint.to_string());
    }
}

pub fn check_platform_crds(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let bundle = sidecar.bundle;
    let keep_crd_names = get_stored_retained_names(bundle);
    let manifests = contents.objects.iter().map(|object| (sidecar.config_map.0, object));
    for (file, object) in bundle.iter_objects().chain(manifests) {
        let name = object.get_name();
        if is_platform_crd(object) && !keep_crd_names.contains(name) && !retained::is_retained(bundle.get_csv(), name) {
            let message = format!("OpenShift installs the CRD {name}, and this bundle's copy would conflict with it");
            let fix = format!("run package again, which omits the CRD; to include it, add --keep-crd {name}");
            findings.add_finding(FindingId::PlatformCrd, file, message, fix);
        }
    }
}
