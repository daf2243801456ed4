//! Claims determine which of two sidecars manages an object, and when a sidecar is superseded.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    arguments::SidecarArguments,
    deployer::Deployer,
    identity::{parse_csv_package, trim_from_first_version, trim_trailing_version},
};
use crate::object::{Json, compute_short_digest, keys, owner::OwnerReference};

/// The version of the format that this release stores on a cluster.
const FORMAT_VERSION: u32 = 3;

/// Identifies the sidecar that manages an object. Format 1 has only the fields up to and including `generation`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Claim {
    #[serde(rename = "namespace")]
    pub namespace: String,
    #[serde(rename = "name")]
    pub name: String,
    #[serde(rename = "uid")]
    pub uid: String,
    #[serde(rename = "created")]
    pub created_at: String,
    /// See [`Deployer::get_lineage`].
    #[serde(rename = "lineage")]
    pub lineage: String,
    /// A digest of every input that can make two pods of one Deployment render different objects.
    #[serde(rename = "release")]
    pub release_digest: String,
    /// The Deployment's generation when the claiming process started.
    #[serde(rename = "generation")]
    pub generation: i64,
    #[serde(rename = "csv", skip_serializing_if = "String::is_empty")]
    pub csv: String,
    /// The installation's record name, even while [`SidecarIdentity::previous_record_name`] is in use.
    #[serde(rename = "record", skip_serializing_if = "String::is_empty")]
    pub record_name: String,
    /// `None` for `run --once`, whose claim never supersedes a sidecar of the same Deployment.
    #[serde(rename = "holder", skip_serializing_if = "Option::is_none")]
    pub holder: Option<ClaimHolder>,
    /// The `FORMAT_VERSION` of the release that wrote the claim. `None` for formats 1 and 2.
    #[serde(rename = "format", skip_serializing_if = "Option::is_none")]
    pub format_version: Option<u32>,
}

/// Identifies the sidecar process of a Deployment that wrote a claim.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClaimHolder {
    /// The pod name, or `None` if the process cannot determine its pod.
    #[serde(rename = "pod", skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// The pod's creation time, or else the process start time, in milliseconds since the Unix epoch.
    #[serde(rename = "since")]
    pub started_at: i64,
    /// A digest of the Deployment's pod template when the process started.
    #[serde(rename = "template")]
    pub template_digest: String,
}

impl Claim {
    pub fn parse(annotation: &str) -> Option<Self> {
        serde_json::from_str(annotation).ok()
    }

    /// Returns the claim on `object` only if `object` also has the managed label. The annotation alone is
    /// insufficient, because controllers copy annotations to the objects that they create.
    pub fn from_managed_object(object: &Value) -> Option<Self> {
        object.get_label(keys::MANAGED_LABEL).and(object.get_annotation(keys::CLAIM_ANNOTATION)).and_then(Self::parse)
    }

    pub fn is_older_format(&self) -> bool {
        self.format_version.is_none()
    }

    pub fn to_annotation(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn to_owner_reference(&self) -> OwnerReference {
        OwnerReference::new("apps/v1", "Deployment", &self.name, &self.uid)
    }

    fn get_ordering_key(&self) -> [&str; 4] {
        [&self.created_at, &self.namespace, &self.name, &self.uid]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClaimPrecedence {
    Own,
    Older,
    Newer,
}

/// The configuration with which this process started. The container may restart long after its Deployment changed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ProcessOrigin {
    /// The value of the env variable `OPERATOR_CONDITION_NAME`.
    pub csv: Option<String>,
    /// From `--manifests-sha256`.
    pub pinned_digest: Option<String>,
    /// A digest of the manifests, flags and env variables that determine the rendered objects.
    pub inputs_digest: String,
    /// From `--record`.
    pub record_name: Option<String>,
    /// From `--previous-record`.
    pub previous_record_name: Option<String>,
    pub holder: Option<ClaimHolder>,
}

/// The object whose deletion or termination causes a claim to expire.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClaimSource<'a> {
    Deployment(&'a str),
    Pod(&'a str),
}

/// The identity of this sidecar, which is compared with the claims on live objects.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SidecarIdentity {
    pub claim: Claim,
    /// The name of this installation's record in format 2, if different from the current name.
    pub previous_record_name: Option<String>,
    /// See [`Deployer::get_previous_lineage`].
    pub previous_lineage: String,
    has_record_flag: bool,
    pinned_digest: Option<String>,
    /// The sidecar arguments in the Deployment when this process started.
    arguments: SidecarArguments,
    /// The Deployment's current generation. Updated together with `template_digest`.
    generation: i64,
    template_digest: String,
}

impl SidecarIdentity {
    pub fn new(deployer: &Deployer, origin: &ProcessOrigin) -> Self {
        let csv = origin.csv.clone().filter(|csv| !csv.is_empty()).or_else(|| deployer.csv.clone()).unwrap_or_default();
        let holder = origin
            .holder
            .clone()
            .map(|holder| ClaimHolder { template_digest: deployer.template_digest.clone(), ..holder });
        let (record_name, previous_record_name) =
            deployer.resolve_record_names(origin.record_name.as_deref(), origin.previous_record_name.as_deref());
        let claim = Claim {
            namespace: deployer.namespace.clone(),
            name: deployer.name.clone(),
            uid: deployer.uid.clone(),
            created_at: deployer.created_at.clone(),
            lineage: deployer.get_lineage(),
            release_digest: compute_short_digest(format!("{} {csv}", origin.inputs_digest)),
            generation: if holder.is_some() { deployer.generation } else { 0 },
            csv,
            record_name,
            holder,
            format_version: Some(FORMAT_VERSION),
        };
        Self {
            claim,
            previous_record_name,
            previous_lineage: deployer.get_previous_lineage(),
            has_record_flag: origin.record_name.is_some(),
            pinned_digest: origin.pinned_digest.clone(),
            arguments: deployer.sidecar_arguments.clone(),
            generation: deployer.generation,
            template_digest: deployer.template_digest.clone(),
        }
    }

    pub fn update_from_deployer(&mut self, deployer: &Deployer) {
        self.generation = deployer.generation;
        self.template_digest.clone_from(&deployer.template_digest);
    }

    /// Returns the reason why this sidecar is superseded and must not write, or `None` if the sidecar is current.
    pub fn find_superseded_reason(&self, deployer: Option<&Deployer>) -> Option<String> {
        let Some(deployer) = deployer else { return Some("its Deployment does not exist".to_owned()) };
        let digests = self.pinned_digest.as_deref().zip(deployer.sidecar_arguments.get_last_value("manifests-sha256"));
        let reason = if deployer.is_deleting {
            "is being deleted".to_owned()
        } else if deployer.uid != self.claim.uid {
            "was deleted and recreated".to_owned()
        } else if digests.is_some_and(|(pinned, deployed)| !pinned.eq_ignore_ascii_case(&deployed)) {
            "now specifies different manifests".to_owned()
        } else if let Some(owner) = deployer.csv.as_ref().filter(|owner| **owner != self.claim.csv) {
            format!("now belongs to {owner}, which is not the CSV of this pod")
        } else if deployer.sidecar_arguments != self.arguments {
            "now specifies different sidecar arguments".to_owned()
        } else {
            return None;
        };
        Some(format!("its Deployment {reason}"))
    }

    /// Returns the precedence of `other` relative to this sidecar. Of two conflicting sidecars that have observed the
    /// same Deployment, exactly one gets [`ClaimPrecedence::Newer`].
    pub fn compare_claim(&self, other: &Claim) -> ClaimPrecedence {
        let local = &self.claim;
        let is_other_newer = match (&local.holder, &other.holder) {
            _ if other.uid != local.uid => other.get_ordering_key() > local.get_ordering_key(),
            (None, _) => return ClaimPrecedence::Own,
            _ if other.release_digest == local.release_digest => return ClaimPrecedence::Own,
            (_, None) => other.generation > local.generation && other.generation >= self.generation,
            // A container restart does not change the pod's creation time, so an old pod remains older.
            (Some(local_holder), Some(other_holder)) if local_holder.pod.is_some() || other_holder.pod.is_some() => {
                (other_holder.pod.is_some(), other_holder.started_at, &other_holder.pod)
                    > (local_holder.pod.is_some(), local_holder.started_at, &local_holder.pod)
            }
            (Some(local_holder), Some(other_holder)) => {
                let get_rank =
                    |holder: &ClaimHolder| (holder.template_digest == self.template_digest, holder.started_at);
                other.generation > self.generation || get_rank(other_holder) > get_rank(local_holder)
            }
        };
        if is_other_newer { ClaimPrecedence::Newer } else { ClaimPrecedence::Older }
    }

    /// Returns the object that determines the expiry of `other`. Returns `None` if this sidecar cannot detect the expiry,
    /// or must not take over afterwards.
    pub fn get_claim_source<'a>(&self, other: &'a Claim) -> Option<ClaimSource<'a>> {
        if other.namespace != self.claim.namespace {
            return None;
        }
        if other.uid != self.claim.uid {
            return Some(ClaimSource::Deployment(&other.name));
        }
        // A pod with an outdated template must not take over while the newer pod is being replaced.
        let is_current =
            self.claim.holder.as_ref().is_some_and(|holder| holder.template_digest == self.template_digest);
        if !is_current {
            return None;
        }
        other.holder.as_ref()?.pod.as_deref().map(ClaimSource::Pod)
    }

    /// Whether `other` belongs to any release of this deployer. Returns false for a second deployer of the same CSV.
    pub fn is_same_installation(&self, other: &Claim) -> bool {
        let local = &self.claim;
        let is_sibling = !local.csv.is_empty() && other.csv == local.csv && other.name != local.name;
        if other.uid == local.uid {
            return true;
        }
        if other.namespace != local.namespace || is_sibling || self.is_similarly_named_installation(other) {
            return false;
        }
        if other.is_older_format() {
            [&local.lineage, &self.previous_lineage].contains(&&other.lineage)
                || other.record_name == local.record_name
                || Some(&other.record_name) == self.previous_record_name.as_ref()
        } else {
            other.lineage == local.lineage
                || (other.record_name == local.record_name && (local.csv.is_empty() || other.csv.is_empty()))
        }
    }

    /// Whether `other` is a different installation that formats 1 and 2 could not distinguish from this installation,
    /// because both names are equal up to their first version-like segment.
    pub fn is_similarly_named_installation(&self, other: &Claim) -> bool {
        let local = &self.claim;
        let other_name = other.lineage.split_once('/').map_or("", |(_, name)| name);
        let other_previous_lineage = format!("{}/{}", other.namespace, trim_from_first_version(other_name));
        // Without a CSV, a shared `--record` declares a deployer as the successor of a deployer with another name.
        let is_named_successor = self.has_record_flag && local.csv.is_empty() && other.record_name == local.record_name;
        if other_previous_lineage != self.previous_lineage || other.name == local.name || is_named_successor {
            return false;
        }
        if !other.is_older_format() {
            return other.lineage != local.lineage;
        }
        let names = if local.csv.is_empty() || other.csv.is_empty() {
            [&local.name, &other.name].map(|name| trim_trailing_version(name))
        } else {
            [&local.csv, &other.csv].map(|name| parse_csv_package(name))
        };
        names[0] != names[1] && names.iter().any(|name| trim_from_first_version(name) != *name)
    }
}

/// Whether `claim` is unexpired. `source` is the live object that [`SidecarIdentity::get_claim_source`] identified.
pub fn is_claim_active(source: &Value, claim: &Claim) -> bool {
    let is_valid_source = match source.get_kind() {
        "Pod" => !["Failed", "Succeeded"].contains(&source["status"]["phase"].as_text()),
        _ => *source.get_metadata("uid") == claim.uid,
    };
    is_valid_source && source.get_metadata("deletionTimestamp").is_null()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_deployer(uid: &str, created_at: &str, generation: i64, template_digest: &str) -> Deployer {
        Deployer {
            uid: uid.into(),
            created_at: created_at.into(),
            generation,
            template_digest: template_digest.into(),
            ..Deployer::default()
        }
    }

    fn build_sidecar_identity(deployer: &Deployer, pod: Option<&str>, started_at: i64) -> SidecarIdentity {
        let holder = Some(ClaimHolder { pod: pod.map(Into::into), started_at, template_digest: String::new() });
        SidecarIdentity::new(
            deployer,
            &ProcessOrigin { inputs_digest: started_at.to_string(), holder, ..ProcessOrigin::default() },
        )
    }

    #[track_caller]
    fn assert_order(older: &SidecarIdentity, newer: &SidecarIdentity) {
        assert_eq!(older.compare_claim(&newer.claim), ClaimPrecedence::Newer);
        assert_eq!(newer.compare_claim(&older.claim), ClaimPrecedence::Older);
    }

    #[test]
    fn claims_of_two_deployers_are_strictly_ordered() {
        for pair in [[("z", "2026"), ("a", "2027")], [("a", "2026"), ("b", "2026")]] {
            let [first, second] =
                pair.map(|(uid, created_at)| build_sidecar_identity(&build_deployer(uid, created_at, 1, "t"), None, 1));
            assert_order(&first, &second);
        }
    }

    #[test]
    fn new_process_supersedes_old_process_until_rollback() {
        let mut old = build_sidecar_identity(&build_deployer("u", "", 1, "old"), None, 1);
        let mut new = build_sidecar_identity(&build_deployer("u", "", 2, "new"), None, 2);
        assert_order(&old, &new);
        for (generation, template, rolled_back) in [(2, "new", false), (3, "third", false), (4, "old", true)] {
            old.update_from_deployer(&build_deployer("u", "", generation, template));
            new.update_from_deployer(&build_deployer("u", "", generation, template));
            if rolled_back { assert_order(&new, &old) } else { assert_order(&old, &new) }
        }
    }

    #[test]
    fn restarted_old_pod_remains_superseded() {
        let new = build_sidecar_identity(&build_deployer("u", "", 2, "new"), Some("a"), 2);
        assert_order(&build_sidecar_identity(&build_deployer("u", "", 3, "new"), Some("b"), 1), &new);
    }

    #[test]
    fn single_pass_and_sidecar_do_not_supersede_each_other() {
        let running = build_sidecar_identity(&build_deployer("u", "", 1, "t"), Some("pod"), 1);
        let once = SidecarIdentity::new(&build_deployer("u", "", 2, "t"), &ProcessOrigin::default());
        assert_eq!(once.compare_claim(&running.claim), ClaimPrecedence::Own);
        assert_eq!(running.compare_claim(&once.claim), ClaimPrecedence::Older);
    }

    #[test]
    fn installations_are_distinguished_by_full_name_in_every_format() {
        let build_identity = |name: &str, csv: &str| {
            let csv = Some(csv.to_owned()).filter(|csv| !csv.is_empty());
            let deployer = Deployer { name: name.into(), uid: format!("{name} {csv:?}"), csv, ..Deployer::default() };
            SidecarIdentity::new(&deployer, &ProcessOrigin::default())
        };
        for (first, second, is_same) in [
            (("engine-a", "engine.v1.0.0"), ("engine-b", "engine.v2.0.0"), true),
            (("engine-a", "engine.v1.0.0"), ("engine-v2-a", "engine-v2.v1.0.0"), false),
            (("ibm-v7000-csi", "ibm-v7000-csi.v1.0.0"), ("ibm-v9000-csi", "ibm-v9000-csi.v1.0.0"), false),
            (("ibm-v7000-csi-1.0.0", "ibm-v7000-csi.v1.0.0"), ("ibm-v7000-csi-2.0.0", "ibm-v7000-csi.v2.0.0"), true),
            (("ibm-v7000-csi-1.0.0", ""), ("ibm-v7000-csi-2.0.0", ""), true),
            (("ibm-v7000-csi", ""), ("ibm-v9000-csi", ""), false),
            (("agent-v1", ""), ("agent-v2", ""), true),
        ] {
            for ((name, csv), (other_name, other_csv)) in [(first, second), (second, first)] {
                let other = build_identity(other_name, other_csv);
                let record = other.previous_record_name.unwrap_or(other.claim.record_name.clone());
                let format_2 = Claim {
                    format_version: None,
                    lineage: other.previous_lineage,
                    record_name: record,
                    ..other.claim.clone()
                };
                let format_1 = Claim { csv: String::new(), record_name: String::new(), ..format_2.clone() };
                for claim in [other.claim, format_2, format_1] {
                    assert_eq!(build_identity(name, csv).is_same_installation(&claim), is_same, "{name} {claim:?}");
                }
            }
        }
    }

    #[test]
    fn claim_parsing_ignores_unknown_fields() {
        let claim = Claim::parse(r#"{"namespace":"n","name":"d","uid":"u","created":"c","future":1}"#);
        assert_eq!(claim.map(|claim| claim.uid).as_deref(), Some("u"));
    }
}
