//! Renders the manifests with the available inputs, and resolves their kinds against the cluster.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use serde_json::Value;

use super::{
    DesiredObject,
    apply::{content::DesiredContent, shared_fields},
    catalog::KindCatalog,
    prune::successors::format_siblings,
    record::config::ConfigSource,
};
use crate::{
    error::InputError,
    manifest::directives::Directives,
    object::{Json, ObjectId, keys, owner::OwnerReference, pod, redact::Redactor},
    render::Renderer,
    settings::{
        InheritedSettings,
        config_spec::{ConfigSpec, WorkloadNames, describe_unknown_keys},
        deployer::Deployer,
    },
};

/// The inputs from the config resource and the settings Secret.
#[derive(Clone)]
pub enum CustomerConfig {
    /// `--config-kind` is not set.
    Disabled,
    Unknown,
    Known {
        spec: Value,
        secret_values: BTreeMap<String, Vec<u8>>,
    },
}

#[derive(Debug)]
struct RenderedManifest {
    manifest_id: ObjectId,
    api_version: String,
    directives: Directives,
    manifest_owners: Vec<OwnerReference>,
    scale_target: Option<(String, String)>,
    workload_names: Option<WorkloadNames>,
    content: Option<Rc<DesiredContent>>,
}

impl RenderedManifest {
    fn new(object: Value, directives: &Directives, has_content: bool) -> Self {
        Self {
            manifest_id: ObjectId::from_object(&object),
            api_version: object.get_api_version().to_owned(),
            directives: directives.clone(),
            manifest_owners: OwnerReference::list_from_object(&object),
            scale_target: shared_fields::get_scale_target(&object),
            workload_names: WorkloadNames::from_object(&object),
            content: has_content.then(|| Rc::new(DesiredContent::new(object, directives.is_replaceable))),
        }
    }
}

#[derive(Debug, Default)]
pub struct RenderedManifests {
    install_namespace: String,
    items: Vec<RenderedManifest>,
    /// `None` while the config is unknown.
    pub settings: Option<InheritedSettings>,
    /// The error if rendering failed although the config is known.
    pub error: Option<InputError>,
    pub warnings: BTreeSet<String>,
    /// A message for each name in the config resource or the settings Secret that has no effect.
    pub unknown_names: Vec<String>,
    pub redactor: Redactor,
}

#[derive(Debug, Default)]
pub struct ApplyPlan {
    pub desired_objects: Vec<DesiredObject>,
    /// The API version and ID of each object whose kind is not known to be served.
    pub unserved_objects: Vec<(String, ObjectId)>,
    /// The IDs that occur more than once after the scope of their kind is resolved.
    pub duplicate_ids: Vec<ObjectId>,
}

impl RenderedManifests {
    pub fn new(renderer: &Renderer, deployer: &Deployer, source: &ConfigSource, customer: CustomerConfig) -> Self {
        let mut settings =
            renderer.build_settings(deployer, source.get_recorded_config().map(|recorded| recorded.config.clone()));
        let mut rendered = Self { install_namespace: deployer.namespace.clone(), ..Self::default() };
        let mut config_spec = ConfigSpec::default();
        match customer {
            CustomerConfig::Disabled => {}
            CustomerConfig::Unknown => settings.values = None,
            CustomerConfig::Known { spec, secret_values } => match ConfigSpec::new(&spec) {
                Ok(spec) => {
                    rendered.unknown_names = describe_unknown_keys(&secret_values, &renderer.chart_settings);
                    settings = settings.with_config_spec(&spec, secret_values, &renderer.rules);
                    config_spec = spec;
                }
                Err(error) => {
                    settings.values = None;
                    rendered.error = Some(InputError::from_location("the config resource", error));
                }
            },
        }
        let is_known = source.is_known() && settings.values.is_some();
        if is_known {
            rendered.error = rendered.render_content(renderer, deployer, &settings).err();
        }
        if !is_known || rendered.error.is_some() {
            rendered.items = renderer
                .render_outlines(deployer, &settings)
                .into_iter()
                .map(|(outline, directives)| RenderedManifest::new(outline, &directives, false))
                .collect();
            // An outline has no containers to compare these names with.
            config_spec.workloads.clear();
        }
        let workloads: Vec<_> = rendered.items.iter_mut().filter_map(|item| item.workload_names.take()).collect();
        rendered.unknown_names.extend(config_spec.describe_unknown_names(&workloads, &renderer.chart_settings));
        rendered.settings = is_known.then_some(settings);
        rendered
    }

    fn render_content(
        &mut self,
        renderer: &Renderer,
        deployer: &Deployer,
        settings: &InheritedSettings,
    ) -> Result<(), InputError> {
        let daemon_set_ids: Vec<ObjectId> = renderer
            .render_outlines(deployer, settings)
            .into_iter()
            .map(|(outline, _)| ObjectId::from_object(&outline).with_default_namespace(true, &deployer.namespace))
            .filter(|id| id.is_kind("apps", "DaemonSet"))
            .collect();
        let siblings = format_siblings(&daemon_set_ids);
        let checksums = RefCell::new(Vec::new());
        let build_item = |mut object: Value, directives: &Directives| {
            for key in &directives.checksum_keys {
                checksums.borrow_mut().extend(pod::get_template(&object).get_annotation(key).map(str::to_owned));
            }
            if let Some(siblings) = &siblings
                && ObjectId::from_object(&object).is_kind("apps", "DaemonSet")
            {
                object.set_annotation(keys::SIBLINGS_ANNOTATION, siblings);
            }
            RenderedManifest::new(object, directives, true)
        };
        let output = renderer.render_and_map(deployer, settings, build_item)?;
        self.items = output.objects;
        self.warnings = output.warnings;
        self.redactor = output.redactor;
        // A checksum may be the digest of a secret value, against which a reader could test guesses.
        if renderer.chart_settings.get_secret_name().is_some() {
            for checksum in checksums.into_inner() {
                self.redactor.add_value(&checksum);
            }
        }
        Ok(())
    }

    /// Builds the manifests without content, for use before the Deployment has been read.
    pub fn from_outlines(renderer: &Renderer, namespace: &str, deployment: &str) -> Self {
        let deployer = Deployer { namespace: namespace.to_owned(), name: deployment.to_owned(), ..Deployer::default() };
        Self::new(renderer, &deployer, &ConfigSource::Unknown, CustomerConfig::Unknown)
    }

    /// Retains the objects of `previous` that have no outline, because they exist only for some values. Otherwise an
    /// invalid value would turn running workloads into orphans, which get no new spec digest and are not in the status.
    pub fn retain_conditional_objects(&mut self, previous: Self) {
        if self.has_content() {
            return;
        }
        let known_ids: BTreeSet<ObjectId> = self.items.iter().map(|item| item.manifest_id.clone()).collect();
        for item in previous.items.into_iter().filter(|item| !known_ids.contains(&item.manifest_id)) {
            self.items.push(RenderedManifest { content: None, ..item });
        }
    }

    pub fn has_content(&self) -> bool {
        self.settings.is_some() && self.error.is_none()
    }

    pub fn get_content(&self, manifest_id: &ObjectId) -> Option<Value> {
        let item = self.items.iter().find(|item| item.manifest_id == *manifest_id)?;
        Some(item.content.as_ref()?.to_value())
    }

    pub fn resolve_plan(&self, catalog: &KindCatalog) -> ApplyPlan {
        let mut scale_targets = BTreeSet::new();
        for item in &self.items {
            if let Some((kind, name)) = &item.scale_target {
                let namespace = item.manifest_id.namespace.as_ref().unwrap_or(&self.install_namespace);
                scale_targets.insert((namespace, kind, name));
            }
        }
        let mut plan = ApplyPlan::default();
        let mut planned_ids = BTreeSet::new();
        for item in &self.items {
            let Some(resource) = catalog.resolve_kind(&item.api_version, &item.manifest_id.kind) else {
                plan.unserved_objects.push((item.api_version.clone(), item.manifest_id.clone()));
                continue;
            };
            let id = item.manifest_id.clone().with_default_namespace(resource.is_namespaced, &self.install_namespace);
            if !planned_ids.insert(id.clone()) {
                plan.duplicate_ids.push(id);
                continue;
            }
            plan.desired_objects.push(DesiredObject {
                content: item.content.clone(),
                lifetime: item.directives.get_lifetime(&id, &self.install_namespace),
                is_replaceable: item.directives.can_replace(&id),
                has_manifest_crd: catalog.find_manifest_resource(&item.api_version, &id.kind).is_some(),
                is_autoscaled: id
                    .namespace
                    .as_ref()
                    .is_some_and(|namespace| scale_targets.contains(&(namespace, &id.kind, &id.name))),
                manifest_owners: item.manifest_owners.clone(),
                placeholder_keys: item.directives.placeholder_keys.clone(),
                id,
                resource,
            });
        }
        plan
    }
}
