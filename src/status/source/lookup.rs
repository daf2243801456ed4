//! Reads the individual objects that determine a fix, only for DaemonSets with a gap.

use std::{collections::BTreeSet, rc::Rc};

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::Value;

use super::{ObjectSource, SourceError, capture::Capture, files::Dump};
use crate::{
    cluster::{discovery, inputs, inputs::SubscriptionLookup, watch::ListScope},
    error::InputError,
    object::{
        Json,
        kinds::Resource,
        owner::{HelmRelease, OwnerReference},
        parse_api_group,
    },
    plan::record::config::ConfigReference,
    reconcile::record,
    settings::toleration_source::{ListPresence, TolerationSource, TolerationSourceKind},
    settings::{
        config_kind::{CONFIG_NAME, ConfigKind},
        deployer::Deployer,
        subscription,
        subscription::SubscriptionConfig,
    },
    status::{
        fix::{
            helm_values::ReleaseValues,
            inputs::{OwnerObject, SidecarObjects},
        },
        report::StatusReport,
    },
};

impl ObjectSource<'_> {
    /// Lists the objects in `scope`. [`Self::Files`] ignores the selectors of `scope`, so it may return more objects.
    pub async fn list_objects(self, scope: ListScope) -> Result<Vec<Value>, SourceError> {
        match self {
            Self::Cluster(api) => Ok(api.list_objects(&scope).await?),
            Self::Files(dump) => dump.list_values(&ListScope { field_selector: None, ..scope }, &|_| true),
        }
    }

    /// Lists the objects of a kind that only some clusters serve. The result is empty if they cannot be read.
    pub async fn list_optional_objects(self, resource: Resource) -> Vec<Value> {
        let scope = ListScope::new(resource, None);
        if let Self::Cluster(api) = self {
            let Resource { api_version, kind, .. } = &scope.resource;
            if !matches!(discovery::resolve_resource(api, api_version, kind).await, Ok(Some(_))) {
                return Vec::new();
            }
        }
        self.list_objects(scope).await.unwrap_or_default()
    }

    /// Returns `None` if the object does not exist. [`Self::Files`] returns an error instead, because a dump may be
    /// incomplete, and searches every namespace if `namespace` is `None`.
    async fn get_object(
        self,
        resource: &Resource,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<Value>, SourceError> {
        match self {
            Self::Cluster(api) => Ok(api
                .to_object_api(resource, &resource.build_id(namespace.unwrap_or(&api.namespace), name))
                .get_object()
                .await?),
            Self::Files(dump) => {
                let scope = ListScope::new(resource.clone(), namespace);
                match &mut dump.list_values(&scope, &|object_name| object_name == name)?[..] {
                    [] => Err(SourceError::from_missing_scope(&scope.with_name(name))),
                    [object] => Ok(Some(object.take())),
                    _ => {
                        let message =
                            format!("{} {name} exists in several namespaces; select one with -n", resource.kind);
                        Err(InputError(message).into())
                    }
                }
            }
        }
    }

    pub async fn get_deployer(self, namespace: Option<&str>, name: &str) -> Result<Option<Deployer>, SourceError> {
        let object = self.get_object(&inputs::get_deployment_resource(), namespace, name).await?;
        Ok(object.as_ref().map(inputs::parse_deployer).transpose()?)
    }

    pub async fn find_subscription(self, deployer: &Deployer) -> Result<SubscriptionLookup, SourceError> {
        match self {
            Self::Cluster(api) => Ok(inputs::fetch_subscription(api, deployer).await?),
            Self::Files(_) if deployer.csv.is_none() => Ok(SubscriptionLookup::WithoutOlm),
            Self::Files(_) => {
                let subscriptions =
                    self.list_objects(ListScope::new(subscription::get_resource(), Some(&deployer.namespace))).await?;
                let Some(object) = subscription::find_subscription(&subscriptions, deployer) else {
                    return Ok(SubscriptionLookup::Missing);
                };
                Ok(SubscriptionLookup::Found {
                    name: object.get_name().to_owned(),
                    uid: object.get_metadata("uid").as_text().to_owned(),
                    config: Box::new(SubscriptionConfig::from_subscription(object)?),
                    list_presence: ListPresence::from_subscription(object),
                })
            }
        }
    }

    /// Returns the config resource of `deployer`, or `None` if its sidecar has no `--config-kind`.
    pub async fn read_config_resource(self, deployer: &Deployer) -> Result<Option<(ConfigKind, Value)>, SourceError> {
        let Some(config_kind) = ConfigKind::from_arguments(&deployer.sidecar_arguments)? else { return Ok(None) };
        match self.get_object(&config_kind.to_resource(), Some(&deployer.namespace), CONFIG_NAME).await? {
            Some(object) => Ok(Some((config_kind, object))),
            None => Err(SourceError::NotFound(format!(
                "the {} {CONFIG_NAME} does not exist; the sidecar creates it when it runs",
                config_kind.kind
            ))),
        }
    }

    /// Returns the deployer `name`, its toleration source, and the objects that determine it. Returns `None` if the
    /// deployer was deleted.
    pub async fn read_toleration_source(
        self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<(Deployer, TolerationSource, SidecarObjects)>, SourceError> {
        if let Self::Files(Dump { capture: Some(capture), .. }) = self
            && capture.deleted_deployers.contains(&format!("{namespace}/{name}"))
        {
            return Ok(None);
        }
        let namespace = Some(namespace);
        let Some(object) = self.get_object(&inputs::get_deployment_resource(), namespace, name).await? else {
            return Ok(None);
        };
        let deployer = inputs::parse_deployer(&object)?;
        let lookup = self.find_subscription(&deployer).await?;
        let mut objects = SidecarObjects { deployment: Some(object), ..SidecarObjects::default() };
        if let SubscriptionLookup::Found { name, .. } = &lookup {
            let subscriptions = self.list_objects(ListScope::new(subscription::get_resource(), namespace)).await?;
            objects.subscription = subscriptions.into_iter().find(|subscription| subscription.get_name() == name);
        }
        let mut source = lookup.to_toleration_source(&deployer);
        match self.read_config_resource(&deployer).await {
            Ok(Some((config_kind, object))) => {
                source = source.with_config_resource(&config_kind, &object["spec"]);
                objects.config_resource = Some(object);
            }
            Err(error) if source.kind != TolerationSourceKind::Subscription => return Err(error),
            // A patch of the Subscription does not require the config resource.
            Ok(None) | Err(_) => {}
        }
        Ok(Some((deployer, source, objects)))
    }

    pub async fn read_release_values(self, release: &HelmRelease) -> Result<ReleaseValues, SourceError> {
        let api = match self {
            Self::Cluster(api) => api,
            Self::Files(dump) => {
                let mut releases = dump.capture.iter().flat_map(|capture| &capture.releases);
                let saved =
                    releases.find(|(namespace, name, _)| (namespace, name) == (&release.namespace, &release.name));
                let missing = || Err("the input files are not from status --save".to_owned());
                return saved.map_or_else(missing, |(.., values)| values.clone()).map_err(SourceError::NotFound);
            }
        };
        let scope = ListScope::new(Resource::from_type::<Secret>(), Some(&release.namespace))
            .with_label_selector(&format!("owner=helm,name={},status=deployed", release.name));
        let secrets = api.list_objects(&scope).await?;
        let latest =
            secrets.iter().max_by_key(|secret| secret.get_label("version").and_then(|text| text.parse::<u64>().ok()));
        latest.and_then(ReleaseValues::from_secret).ok_or_else(|| {
            SourceError::NotFound(format!("no Secret in {} stores a deployed revision", release.namespace))
        })
    }

    /// Lists the namespaces that OpenShift's cluster operators manage. Optional operators share `openshift-operators`.
    pub async fn list_cluster_operator_namespaces(self) -> BTreeSet<String> {
        let mut namespaces = BTreeSet::new();
        for operator in self.list_optional_objects(get_cluster_operator_resource()).await {
            for related in operator["status"]["relatedObjects"].as_items() {
                let name = related["name"].as_text();
                if related["resource"] == "namespaces"
                    && name.starts_with("openshift-")
                    && name != "openshift-operators"
                {
                    namespaces.insert(name.to_owned());
                }
            }
        }
        namespaces
    }

    /// Reads the recorded config that the sidecar uses after its Subscription is deleted. The error is a message that
    /// explains why the record cannot be read or verified.
    pub async fn read_recorded_config(
        self,
        deployer: &Deployer,
        report: &StatusReport,
    ) -> Result<Option<SubscriptionConfig>, String> {
        let config_references: Vec<ConfigReference> =
            report.coverages.iter().filter_map(|coverage| coverage.daemon_set.config_reference.clone()).collect();
        match self {
            Self::Cluster(api) => record::read_recorded_config(api, deployer, &config_references).await,
            Self::Files(_) => Err("the sidecar's record is not read from input files".to_owned()),
        }
    }

    /// Returns the owner that `reference` identifies, or `None` if no object with that name and UID exists.
    pub async fn get_owner(
        self,
        reference: &OwnerReference,
        namespace: &str,
    ) -> Result<Option<OwnerObject>, SourceError> {
        let OwnerReference { api_version, kind, name, uid, .. } = reference;
        let crd_resource = Resource::from_type::<CustomResourceDefinition>();
        let group = parse_api_group(api_version);
        let (resource, crd) = match (Resource::find_builtin(api_version, kind), self) {
            (Some(builtin), _) => (builtin, None),
            (None, Self::Cluster(api)) => {
                let Some(resource) = discovery::resolve_resource(api, api_version, kind).await? else {
                    return Ok(None);
                };
                let crd = self.get_object(&crd_resource, None, &format!("{}.{group}", resource.plural)).await?;
                (resource, crd)
            }
            (None, Self::Files(dump)) => {
                let is_in_group = |name: &str| name.split_once('.').is_some_and(|(_, crd_group)| crd_group == group);
                let mut crds = dump.list_values(&ListScope::new(crd_resource, None), &is_in_group)?.into_iter();
                crds.find_map(|crd| Some((Resource::from_crd(&crd, api_version, kind)?, Some(crd))))
                    .ok_or_else(|| InputError(format!("the input files contain no CRD for {kind}")))?
            }
        };
        let object =
            self.get_object(&resource, Some(namespace), name).await?.filter(|object| object.get_metadata("uid") == uid);
        Ok(object.map(|object| OwnerObject { resource, object, crd: crd.map(Rc::new) }))
    }

    pub async fn serves_policies(self) -> Result<bool, SourceError> {
        match self {
            Self::Cluster(api) => Ok(discovery::find_policy_version(api).await?.is_some()),
            Self::Files(Dump { capture: Some(Capture { serves_policies: Some(is_served), .. }), .. }) => Ok(*is_served),
            Self::Files(dump) => Ok(dump
                .serves_kind("admissionregistration.k8s.io", "MutatingAdmissionPolicy")
                .ok_or_else(|| InputError::new("the input files contain no discovery data"))?),
        }
    }
}

pub fn get_cluster_operator_resource() -> Resource {
    let [api_version, kind, plural] =
        ["config.openshift.io/v1", "ClusterOperator", "clusteroperators"].map(str::to_owned);
    Resource { api_version, kind, plural, is_namespaced: false }
}
