//! Reads the owners, deployers and Helm releases that determine the fixes for some DaemonSets.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use super::{
    fix::inputs::{FixInputs, Lookup, OwnerChain, OwnerObject, ReleaseInputs, SidecarInputs, SidecarObjects},
    model::DaemonSet,
    query::{CoverageCriteria, DaemonSetSelection, StatusQuery},
    report::StatusReport,
    source::{ObjectSource, SourceError},
};
use crate::{
    cluster::run_requests_concurrently,
    object::{
        Json,
        owner::{HelmRelease, Owner, OwnerReference},
    },
    settings::claim::Claim,
    targets::retention::format_deployer_name,
};

/// Ends a cycle of ownerReferences.
const MAX_ANCESTORS: usize = 5;

type DaemonSets = Vec<Rc<DaemonSet>>;

pub async fn read_fix_inputs(source: ObjectSource<'_>, report: &StatusReport, daemon_sets: &[&DaemonSet]) -> FixInputs {
    let mut reader = InputReader::new(source, report);
    let foreign: Vec<&DaemonSet> = daemon_sets
        .iter()
        .copied()
        .filter(|daemon_set| daemon_set.claim.is_none() && daemon_set.owner.is_some())
        .collect();
    let policy_support =
        if foreign.is_empty() { Ok(false) } else { source.serves_policies().await.map_err(|error| error.to_string()) };
    let mut inputs = FixInputs {
        chains: reader.read_chains(&foreign).await,
        sidecars: BTreeMap::new(),
        releases: BTreeMap::new(),
        cluster_operator_namespaces: if foreign.is_empty() {
            BTreeSet::new()
        } else {
            source.list_cluster_operator_namespaces().await
        },
        policy_support,
    };
    for daemon_set in daemon_sets {
        if let Some(claim) = inputs.find_sidecar_claim(daemon_set)
            && inputs.get_sidecar(&claim).is_none()
        {
            inputs.sidecars.insert(format_deployer_name(&claim), reader.read_sidecar(&claim).await);
        }
    }
    // The namespaces in which each release owns a DaemonSet directly.
    let mut releases: BTreeMap<HelmRelease, BTreeSet<&str>> = BTreeMap::new();
    for daemon_set in &foreign {
        if let Some(release) = daemon_set.owner.as_ref().and_then(Owner::as_helm_release) {
            releases.entry(release.clone()).or_default().insert(daemon_set.get_namespace());
        }
    }
    let sidecar_owners =
        inputs.sidecars.values().filter_map(|sidecar| Owner::from_object(sidecar.objects.get_source_object()?));
    for owner in inputs.chains.values().filter_map(|chain| chain.find_top_owner()).chain(sidecar_owners) {
        if let Some(release) = owner.as_helm_release() {
            releases.entry(release.clone()).or_default();
        }
    }
    let all_values =
        run_requests_concurrently(releases.keys().map(|release| source.read_release_values(release))).await;
    for ((release, namespaces), values) in releases.into_iter().zip(all_values) {
        let release_inputs = reader.read_release_daemon_sets(&release, namespaces).await;
        inputs.releases.insert(
            release,
            match release_inputs {
                Ok(daemon_sets) => ReleaseInputs { values: values.map_err(|error| error.to_string()), daemon_sets },
                Err(error) => ReleaseInputs { values: Err(error), daemon_sets: Vec::new() },
            },
        );
    }
    inputs
}

struct InputReader<'a> {
    source: ObjectSource<'a>,
    report: &'a StatusReport,
    /// Keyed by namespace. `None` is all namespaces.
    daemon_set_cache: BTreeMap<Option<String>, Lookup<DaemonSets>>,
}

impl<'a> InputReader<'a> {
    fn new(source: ObjectSource<'a>, report: &'a StatusReport) -> Self {
        let mut lists: BTreeMap<Option<String>, DaemonSets> = BTreeMap::new();
        if matches!(report.query.selection, DaemonSetSelection::All) {
            for coverage in &report.coverages {
                let daemon_set = &coverage.daemon_set;
                lists.entry(daemon_set.id.namespace.clone()).or_default().push(daemon_set.clone());
                if report.query.namespace.is_none() {
                    lists.entry(None).or_default().push(daemon_set.clone());
                }
            }
        }
        Self {
            source,
            report,
            daemon_set_cache: lists.into_iter().map(|(namespace, list)| (namespace, Ok(list))).collect(),
        }
    }

    async fn find_daemon_sets(
        &mut self,
        namespace: Option<&str>,
        predicate: &dyn Fn(&DaemonSet) -> bool,
    ) -> Lookup<DaemonSets> {
        let key = namespace.map(str::to_owned);
        if !self.daemon_set_cache.contains_key(&key) {
            let result = self.list_daemon_sets(DaemonSetSelection::All, namespace).await;
            self.daemon_set_cache.insert(key.clone(), result);
        }
        match self.daemon_set_cache.get(&key) {
            Some(Err(error)) => Err(error.clone()),
            result => {
                Ok(result.into_iter().flatten().flatten().filter(|daemon_set| predicate(daemon_set)).cloned().collect())
            }
        }
    }

    async fn list_daemon_sets(&self, selection: DaemonSetSelection, namespace: Option<&str>) -> Lookup<DaemonSets> {
        let query =
            StatusQuery { selection, namespace: namespace.map(str::to_owned), criteria: CoverageCriteria::default() };
        self.source.list_daemon_sets(&query).await.map_err(|error| error.to_string())
    }

    /// Omits an owner that does not exist or, with a warning, that cannot be read.
    async fn read_chains(&mut self, daemon_sets: &[&DaemonSet]) -> BTreeMap<String, Rc<OwnerChain>> {
        let mut references = BTreeMap::new();
        for daemon_set in daemon_sets {
            for reference in &daemon_set.owner_references {
                references.insert(&reference.uid, (reference, daemon_set.get_namespace()));
            }
        }
        let requests = references.values().map(|(reference, namespace)| read_owners(self.source, reference, namespace));
        let results = run_requests_concurrently(requests).await;
        let mut chains = BTreeMap::new();
        for ((uid, (reference, _)), result) in references.into_iter().zip(results) {
            let is_owned = |daemon_set: &DaemonSet| daemon_set.owner_references.iter().any(|owner| owner.uid == *uid);
            let chain = match result {
                Ok(None) => continue,
                Ok(Some((owner, ancestors))) => self
                    .find_daemon_sets(owner.object.get_namespace(), &is_owned)
                    .await
                    .map(|daemon_sets| OwnerChain { owner, ancestors, daemon_sets }),
                Err(error) => Err(error.to_string()),
            };
            match chain {
                Ok(chain) => {
                    chains.insert(uid.clone(), Rc::new(chain));
                }
                Err(error) => {
                    tracing::warn!("cannot read the settings of {} {}: {error}", reference.kind, reference.name);
                }
            }
        }
        chains
    }

    async fn read_sidecar(&mut self, claim: &Claim) -> SidecarInputs {
        let mut sidecar = SidecarInputs {
            toleration_source: Ok(None),
            objects: SidecarObjects::default(),
            daemon_sets: Ok(Vec::new()),
        };
        let (deployer, source, objects) = match self.source.read_toleration_source(&claim.namespace, &claim.name).await
        {
            Ok(Some(found)) => found,
            Ok(None) => return sidecar,
            Err(error) => return SidecarInputs { toleration_source: Err(error.to_string()), ..sidecar },
        };
        let namespace = deployer.namespace.clone();
        let selection = DaemonSetSelection::ByDeployer(Box::new(deployer));
        sidecar.daemon_sets = if self.report.query.namespace.is_none() && self.daemon_set_cache.contains_key(&None) {
            self.find_daemon_sets(None, &|daemon_set| selection.includes_daemon_set(daemon_set)).await
        } else {
            self.list_daemon_sets(selection, Some(&namespace)).await
        };
        if let Ok(daemon_sets) = &mut sidecar.daemon_sets {
            daemon_sets.retain(|daemon_set| daemon_set.claim.is_none() || daemon_set.inherits_tolerations);
        }
        SidecarInputs { toleration_source: Ok(Some(source)), objects, ..sidecar }
    }

    async fn read_release_daemon_sets(
        &mut self,
        release: &HelmRelease,
        namespaces: BTreeSet<&str>,
    ) -> Lookup<DaemonSets> {
        let is_owned =
            |daemon_set: &DaemonSet| daemon_set.owner.as_ref().and_then(Owner::as_helm_release) == Some(release);
        let mut daemon_sets = Vec::new();
        for namespace in namespaces {
            daemon_sets.extend(self.find_daemon_sets(Some(namespace), &is_owned).await?);
        }
        Ok(daemon_sets)
    }
}

/// Returns the owner that `reference` identifies, and its controllers as far as they can be read.
async fn read_owners(
    source: ObjectSource<'_>,
    reference: &OwnerReference,
    namespace: &str,
) -> Result<Option<(OwnerObject, Vec<OwnerObject>)>, SourceError> {
    let Some(owner) = source.get_owner(reference, namespace).await? else { return Ok(None) };
    let mut ancestors: Vec<OwnerObject> = Vec::new();
    while ancestors.len() < MAX_ANCESTORS
        && let Some(controller) = OwnerReference::find_controller(&ancestors.last().unwrap_or(&owner).object)
        && let Ok(Some(ancestor)) = source.get_owner(&controller, namespace).await
    {
        ancestors.push(ancestor);
    }
    Ok(Some((owner, ancestors)))
}
