//! The names that this program stores on cluster objects. Every later release must read them.

/// The field manager of every write, and the name of the sidecar's container.
pub const PROGRAM_NAME: &str = "toleration-propagator";
pub const KEY_PREFIX: &str = "toleration-propagator/";

/// The label that selects managed objects in watches. The value is always `true`.
pub const MANAGED_LABEL: &str = "toleration-propagator/managed";
pub const MANAGED_SELECTOR: &str = "toleration-propagator/managed=true";

/// Identifies the deployer that manages the object: a [`crate::settings::claim::Claim`] as JSON.
pub const CLAIM_ANNOTATION: &str = "toleration-propagator/claim";
/// On a workload: the digest that verifies the Subscription config stored in the record.
pub const CONFIG_DIGEST_ANNOTATION: &str = "toleration-propagator/config-digest";
/// Format 1 stored the Subscription's `spec.config` in this workload annotation. The value is migrated to the record.
pub const CONFIG_ANNOTATION: &str = "toleration-propagator/subscription-config";
/// The record's key for the Subscription's config.
pub const RECORDED_CONFIG_KEY: &str = "subscription-config.json";
/// On a workload: the digest that verifies the config resource's `spec` stored in the record.
pub const SPEC_DIGEST_ANNOTATION: &str = "toleration-propagator/spec-digest";
/// On a workload: `true` once the installation has applied a value from the settings Secret.
pub const SETTINGS_SECRET_ANNOTATION: &str = "toleration-propagator/uses-settings-secret";
/// On a ServiceAccount: the comma-separated `imagePullSecrets` that come from the manifest.
pub const PULL_SECRETS_ANNOTATION: &str = "toleration-propagator/image-pull-secrets";
/// On a Secret or ConfigMap: a comma-separated digest of each value that the claiming installation wrote.
pub const KEY_DIGESTS_ANNOTATION: &str = "toleration-propagator/key-digests";
/// On a role, binding or SCC that several installations apply: the grants of each installation, as a JSON list.
/// See [`crate::plan::live::shared_grants`].
pub const SHARED_GRANTS_ANNOTATION: &str = "toleration-propagator/shared-grants";
/// On a replaceable Job or Pod: the digest of the rendered manifest from which the object was created.
pub const CONTENT_DIGEST_ANNOTATION: &str = "toleration-propagator/content";
/// On a DaemonSet, Deployment, StatefulSet or ReplicaSet: the digest of the last applied pod template and update
/// strategy. It distinguishes a drift repair from an update after a restart.
pub const TEMPLATE_DIGEST_ANNOTATION: &str = "toleration-propagator/template-digest";
/// On a DaemonSet whose release has several: a comma-separated digest of each one's namespace and name. See
/// [`crate::plan::prune::successors`].
pub const SIBLINGS_ANNOTATION: &str = "toleration-propagator/siblings";
/// On a pod that has outlived a replaced DaemonSet: a digest of the DaemonSet's name.
pub const REPLACED_LABEL: &str = "toleration-propagator/replaced";
/// On a target object: the added tolerations and their writers, as JSON. See [`crate::targets::added`].
pub const ADDED_ANNOTATION: &str = "toleration-propagator/added";
/// The prefix, followed by a digest, of the annotation that records a toleration added by an admission policy.
/// See [`crate::targets::admitted`].
pub const ADMITTED_ANNOTATION_PREFIX: &str = "toleration-propagator/admitted-";
/// On an admission policy: the tolerations that the policy adds, as JSON. See [`crate::targets::policy`].
pub const POLICY_ANNOTATION: &str = "toleration-propagator/policy";
/// The label that selects a writer's admission policies. The value is `tolerate`, or a digest of a deployer's lineage.
pub const WRITER_LABEL: &str = "toleration-propagator/writer";
/// On a cluster owner: the name of the bundle's other cluster owner, which this installation does not use.
pub const REPLACES_ANNOTATION: &str = "toleration-propagator/replaces";
/// An administrator sets this annotation to `true` on a live object to pause its reconciliation.
pub const PAUSED_ANNOTATION: &str = "toleration-propagator/paused";

/// The manifest of the last client-side apply, as JSON.
pub const LAST_APPLIED_ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// OLM v0's labels for the CSV that owns an object.
pub const OLM_OWNER_LABEL: &str = "olm.owner";
pub const OLM_OWNER_KIND_LABEL: &str = "olm.owner.kind";
pub const OLM_OWNER_NAMESPACE_LABEL: &str = "olm.owner.namespace";
/// OLM v1's label for the ClusterExtension that owns an object.
pub const OLM_V1_OWNER_LABEL: &str = "olm.operatorframework.io/owner-name";
