//! One writer's MutatingAdmissionPolicy for one target: the selected objects and the tolerations to add.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    ObjectSelection, Target, WILDCARD,
    added::{AddedTolerations, COMMAND_WRITER},
    admitted::AdmittedEntry,
    edit::contains_ignoring_seconds,
    insertion::{admit_entry, is_entry_redundant},
    location::ListSelector,
    policy_spec,
    request::TolerationRequest,
};
use crate::{
    object::{
        Json, ObjectId, compute_short_digest, keys, kinds::Resource, parse_api_group, pod, selector::LabelSelector,
    },
    settings::claim::Claim,
    toleration::Toleration,
};

/// Excludes Job and Pod, whose pod spec is immutable, and ReplicaSet, whose mutation makes the Deployment controller
/// create ReplicaSets in an infinite loop.
const SUPPORTED_KINDS: [(&str, &str); 4] =
    [("apps", "DaemonSet"), ("apps", "Deployment"), ("apps", "StatefulSet"), ("batch", "CronJob")];

/// The API server converts a larger number in a CEL expression to a string, and then rejects the write.
const MAX_TOLERATION_SECONDS: u64 = (1 << 53) - 1;

#[derive(Debug, Clone, PartialEq)]
pub struct Policy {
    /// The name of the policy and of its binding. Derived from the writer and the selection, so each policy has one
    /// writer.
    pub name: String,
    /// The policy's name in storage format 2, if different from `name`. An existing policy retains that name.
    pub previous_name: Option<String>,
    pub(super) resource: Resource,
    /// `None` for all namespaces.
    pub namespace: Option<String>,
    pub selection: ObjectSelection,
    pub(super) object_selector: Value,
    /// `None` for the `tolerate` command.
    deployer: Option<Claim>,
    pub record: PolicyRecord,
}

/// Stored as JSON in the policy's [`keys::POLICY_ANNOTATION`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyRecord {
    /// The `tolerate` arguments that select the policy's objects.
    #[serde(rename = "objects")]
    pub object_arguments: Vec<String>,
    #[serde(rename = "tolerations")]
    pub tolerations: Vec<Toleration>,
    /// The `NAMESPACE/NAME` of each selected object that the policy does not mutate.
    #[serde(rename = "except", skip_serializing_if = "BTreeSet::is_empty")]
    pub excluded_objects: BTreeSet<String>,
    /// For each object whose update is deferred, by `NAMESPACE/NAME`, the entries to add instead of `tolerations`.
    #[serde(rename = "deferred", skip_serializing_if = "BTreeMap::is_empty")]
    pub deferred_objects: BTreeMap<String, Vec<Toleration>>,
}

impl PolicyRecord {
    pub fn has_entries(&self) -> bool {
        !self.tolerations.is_empty() || self.deferred_objects.values().any(|entries| !entries.is_empty())
    }

    /// Returns the target that `object_arguments` select. This is the inverse of [`Policy::from_target`].
    pub fn parse_target(object_arguments: &[String]) -> Option<Target> {
        let (kind, selection, scope) = match object_arguments {
            [object, scope] => {
                object.split_once('/').map(|(kind, name)| (kind, ObjectSelection::Name(name.to_owned()), scope))?
            }
            [kind, flag, scope] => {
                let selector = flag.strip_prefix("--selector=").map(str::to_owned);
                (kind.as_str(), selector.map_or(ObjectSelection::All, ObjectSelection::Labels), scope)
            }
            _ => return None,
        };
        let Resource { api_version, kind, .. } = Resource::find_builtin_by_name(kind)?;
        let namespace = Some(scope.strip_prefix("--namespace=").unwrap_or(WILDCARD).to_owned());
        Some(Target { api_version, kind, namespace, selection, location: ListSelector::PodSpec, start_with: None })
    }

    pub fn from_policy(policy: &Value) -> Option<Self> {
        serde_json::from_str(policy.get_annotation(keys::POLICY_ANNOTATION)?).ok()
    }
}

/// Returns the claim of the deployer that last wrote `policy`.
pub fn read_claim(policy: &Value) -> Option<Claim> {
    policy.get_annotation(keys::CLAIM_ANNOTATION).and_then(Claim::parse)
}

/// Returns the policy resource and the binding resource of `api_version`.
pub fn build_policy_resources(api_version: &str) -> [Resource; 2] {
    [
        ("MutatingAdmissionPolicy", "mutatingadmissionpolicies"),
        ("MutatingAdmissionPolicyBinding", "mutatingadmissionpolicybindings"),
    ]
    .map(|(kind, plural)| Resource {
        api_version: api_version.to_owned(),
        kind: kind.to_owned(),
        plural: plural.to_owned(),
        is_namespaced: false,
    })
}

/// The value of [`keys::WRITER_LABEL`] on the policies of `writer`.
pub fn format_writer_label(writer: &str) -> String {
    if writer == COMMAND_WRITER { COMMAND_WRITER.to_owned() } else { compute_short_digest(writer) }
}

impl Policy {
    pub fn supports_target(target: &Target) -> bool {
        target.location == ListSelector::PodSpec
            && SUPPORTED_KINDS.contains(&(parse_api_group(&target.api_version), &target.kind))
    }

    /// Builds the policy of `request`'s writer for `target`, without tolerations. Returns `None` if `target` supports
    /// no policy.
    pub fn from_target(target: &Target, default_namespace: &str, request: &TolerationRequest) -> Option<Self> {
        if !Self::supports_target(target) {
            return None;
        }
        let resource = Resource::find_builtin(&target.api_version, &target.kind)?;
        let namespace = target.resolve_namespace(default_namespace);
        let kind = resource.kind.to_lowercase();
        let (object_selector, name, mut object_arguments) = match &target.selection {
            ObjectSelection::Name(name) => (json!({}), name.as_str(), vec![format!("{kind}/{name}")]),
            ObjectSelection::Labels(text) => (
                text.parse::<LabelSelector>().ok()?.to_api_selector()?,
                "",
                vec![kind.clone(), format!("--selector={text}")],
            ),
            ObjectSelection::All => (json!({}), "", vec![kind.clone(), "--all".to_owned()]),
        };
        object_arguments
            .push(namespace.map_or("--all-namespaces".to_owned(), |namespace| format!("--namespace={namespace}")));
        let format_name = |writer: &str| {
            let identity = json!([writer, kind, namespace.unwrap_or(WILDCARD), name, object_selector]);
            format!(
                "{}-{}-{kind}-{}",
                keys::PROGRAM_NAME,
                namespace.unwrap_or("all"),
                compute_short_digest(identity.to_string())
            )
        };
        let deployer = request.deployer.as_ref().map(|identity| identity.claim.clone());
        // Exclude the deployer by name: its sidecar container can have any name, so `matchConditions` may not detect
        // it.
        let mut excluded_objects = BTreeSet::new();
        if resource.kind == "Deployment"
            && let Some(claim) = &deployer
        {
            excluded_objects.insert(format!("{}/{}", claim.namespace, claim.name));
        }
        Some(Self {
            name: format_name(request.get_writer()),
            previous_name: request.get_previous_writer().map(format_name),
            resource,
            namespace: namespace.map(str::to_owned),
            selection: target.selection.clone(),
            object_selector,
            deployer,
            record: PolicyRecord { object_arguments, excluded_objects, ..PolicyRecord::default() },
        })
    }

    /// Sets the tolerations to `recorded`, minus the entries that `request` removes, plus the entries that `request`
    /// adds.
    pub fn update_tolerations(&mut self, mut recorded: Vec<Toleration>, request: &TolerationRequest) {
        recorded.retain(|entry| is_safe_to_admit(entry) && !request.should_release(entry, false));
        for requested in request.requested.iter().filter(|requested| is_safe_to_admit(requested)) {
            if !contains_ignoring_seconds(&recorded, requested) {
                recorded.push(requested.clone());
            }
        }
        self.record.tolerations = recorded;
    }

    pub fn exclude_object(&mut self, id: &ObjectId) {
        let is_in_scope = id.kind == self.resource.kind && (self.namespace.is_none() || self.namespace == id.namespace);
        if is_in_scope {
            self.record.excluded_objects.insert(format_qualified_name(id));
        }
    }

    /// Makes the policy add to `workload` only the entries that it already has. An exclusion would instead let the
    /// owner's next write remove those entries.
    pub fn defer_object(&mut self, workload: &Value, request: &TolerationRequest) {
        let admitted = AdmittedEntry::list_from_object(workload);
        let added = AddedTolerations::from_object(workload);
        let is_own_writer = |writer: &String| request.is_own_writer(writer, added.deployers.get(writer));
        let is_own_entry = |entry: &Toleration| {
            request.requested.contains(entry)
                || admitted
                    .iter()
                    .any(|(_, admitted)| admitted.toleration == *entry && admitted.is_written_for(request))
                || added
                    .entries
                    .iter()
                    .any(|added| added.toleration == *entry && added.writers.iter().any(is_own_writer))
        };
        let mut entries = get_pod_tolerations(workload);
        entries.retain(|entry| is_safe_to_admit(entry) && is_own_entry(entry));
        self.record.deferred_objects.insert(format_qualified_name(&ObjectId::from_object(workload)), entries);
    }

    pub fn defers_object(&self, id: &ObjectId) -> bool {
        self.record.deferred_objects.contains_key(&format_qualified_name(id))
    }

    pub fn excludes_object(&self, id: &ObjectId) -> bool {
        self.record.excluded_objects.contains(&format_qualified_name(id))
    }

    /// Whether the policy excludes all of `selected`, the objects that currently match its selection.
    pub fn excludes_all_objects(&self, mut selected: impl ExactSizeIterator<Item = ObjectId>) -> bool {
        if let (ObjectSelection::Name(name), Some(namespace)) = (&self.selection, &self.namespace) {
            return self.excludes_object(&self.resource.build_id(namespace, name));
        }
        // The deployer is always excluded, and the policy must still exist for objects that are created later.
        let is_deployer = |id: &ObjectId| {
            self.deployer.as_ref().is_some_and(|claim| id.kind == "Deployment" && id.name == claim.name)
        };
        selected.len() > 0 && selected.all(|id| self.excludes_object(&id) && !is_deployer(&id))
    }

    /// Returns the manifests of the policy and its binding.
    pub fn to_objects(&self, api_version: &str) -> [Value; 2] {
        let writer = self.deployer.as_ref().map_or(COMMAND_WRITER, |claim| &claim.lineage);
        let [mut policy, mut binding] = build_policy_resources(api_version).map(|resource| {
            json!({"apiVersion": api_version, "kind": resource.kind,
                "metadata": {"name": self.name, "labels": {keys::WRITER_LABEL: format_writer_label(writer)}}})
        });
        policy.set_annotation(keys::POLICY_ANNOTATION, &serde_json::to_string(&self.record).unwrap_or_default());
        if let Some(claim) = &self.deployer {
            policy.set_annotation(keys::CLAIM_ANNOTATION, &claim.to_annotation());
        }
        policy.set_path(&["spec"], policy_spec::build_spec(self));
        binding.set_path(&["spec", "policyName"], self.name.as_str());
        [policy, binding]
    }

    pub(super) fn build_admitted_entry(&self, toleration: &Toleration) -> AdmittedEntry {
        // Omit the claim fields that differ between pods of one deployer, because they would cause redundant writes.
        let deployer = self.deployer.clone().map(|Claim { namespace, name, uid, created_at, lineage, .. }| Claim {
            namespace,
            name,
            uid,
            created_at,
            lineage,
            ..Claim::default()
        });
        AdmittedEntry {
            toleration: toleration.clone(),
            policy: self.name.clone(),
            object_arguments: self.record.object_arguments.clone(),
            deployer,
        }
    }

    /// Mutates `object` as the API server will, for a dry run in which the policy does not exist yet.
    pub fn simulate_admission(&self, object: &mut Value, old_object: &Value) {
        let previous = get_pod_tolerations(old_object);
        for entry in &self.record.tolerations {
            let mut list = get_pod_tolerations(object);
            if admit_entry(&mut list, entry, &previous) {
                if let Some(spec) = pod::get_spec_mut(object) {
                    spec.set_path(&["tolerations"], Toleration::to_list(&list));
                }
                let (key, value) = self.build_admitted_entry(entry).to_annotation();
                object.set_annotation(&key, &value);
            }
        }
    }

    /// Whether `stored`, the API server's response to `sent`, shows that the policy has the changes of `request`. Other
    /// entries are ignored, because a concurrent run may have added or removed them.
    pub fn is_in_effect(&self, request: &TolerationRequest, sent: &Value, stored: &Value) -> bool {
        let recorded = &self.record.tolerations;
        let list = get_pod_tolerations(stored);
        let is_outdated = |AdmittedEntry { policy, toleration, .. }: &AdmittedEntry| {
            *policy == self.name && !recorded.contains(toleration) && request.should_release(toleration, false)
        };
        let mut requested = recorded.iter().filter(|entry| contains_ignoring_seconds(&request.requested, entry));
        requested.all(|entry| is_entry_redundant(&list, entry))
            && !AdmittedEntry::list_added_by_admission(sent, stored).iter().any(is_outdated)
    }
}

pub fn get_pod_tolerations(workload: &Value) -> Vec<Toleration> {
    Toleration::parse_list(&pod::get_spec(workload)["tolerations"]).unwrap_or_default()
}

fn format_qualified_name(id: &ObjectId) -> String {
    format!("{}/{}", id.namespace.as_deref().unwrap_or_default(), id.name)
}

/// Whether every API server accepts `entry`. An invalid entry would make each write of the owner fail.
fn is_safe_to_admit(entry: &Toleration) -> bool {
    let mut fields = entry.to_value();
    let seconds = fields.remove_path(&["tolerationSeconds"]).unwrap_or_default();
    let are_seconds_valid = seconds.is_null()
        || (fields["effect"] == "NoExecute"
            && seconds.as_i64().is_some_and(|seconds| seconds.unsigned_abs() <= MAX_TOLERATION_SECONDS));
    let is_known_field = |(name, value): (&String, &Value)| {
        ["key", "operator", "value", "effect"].contains(&name.as_str()) && (value.is_string() || value.is_null())
    };
    // The parser of the `T` syntax validates keys, values and effects by the API server's rules.
    let is_valid = |entry: Toleration| {
        let parsed = entry.to_string().parse().or_else(|_| serde_json::from_value(json!({"operator": "Exists"})));
        parsed.is_ok_and(|parsed: Toleration| parsed == entry)
    };
    are_seconds_valid && fields.iter_fields().all(is_known_field) && serde_json::from_value(fields).is_ok_and(is_valid)
}
