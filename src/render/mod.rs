//! Renders the desired objects from the manifests and the inherited settings. Every command uses this renderer.

mod checksums;
mod inherit;
mod offline;
pub mod references;
pub mod substitute;
pub mod variables;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use serde_json::Value;

use self::{
    checksums::{ChecksumInputs, DataDigests},
    substitute::SizeBudget,
    variables::{DeclaredVariables, VariableMode, Variables},
};
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest::{Manifest, compact::CompactManifest, directives::Directives},
    object::{Json, ObjectId, kinds::Resource, pod, redact::Redactor},
    settings::{
        InheritedSettings, TolerationRules,
        deployer::Deployer,
        env::{Environment, ProcessEnv},
        subscription::SubscriptionConfig,
    },
    values::{ChartSettings, ResolvedValues},
};

/// The rendering inputs that are constant for the lifetime of the process.
#[derive(Debug, Default)]
pub struct Renderer {
    /// The manifests that are the same for all values of the settings. `chart_settings` contains the others.
    pub manifests: Vec<CompactManifest>,
    pub declared_variables: DeclaredVariables,
    pub rules: TolerationRules,
    pub process_env: ProcessEnv,
    pub chart_settings: ChartSettings,
}

#[derive(Debug)]
pub struct RenderOutput<T = Value> {
    /// One object for each manifest, in input order.
    pub objects: Vec<T>,
    pub warnings: BTreeSet<String>,
    pub redactor: Redactor,
}

impl Renderer {
    pub fn build_settings(&self, deployer: &Deployer, config: Option<SubscriptionConfig>) -> InheritedSettings {
        InheritedSettings::new(deployer, config, &self.rules)
    }

    pub fn render_manifests(
        &self,
        deployer: &Deployer,
        settings: &InheritedSettings,
    ) -> Result<RenderOutput, InputError> {
        self.render_and_map(deployer, settings, |object, _| object)
    }

    pub fn has_manifests(&self) -> bool {
        !self.manifests.is_empty() || !self.chart_settings.variants.objects.is_empty()
    }

    /// Retains only the result of `map_object` for each object, so that only one parsed object is in memory at a time.
    pub fn render_and_map<T>(
        &self,
        deployer: &Deployer,
        settings: &InheritedSettings,
        map_object: impl Fn(Value, &Directives) -> T,
    ) -> Result<RenderOutput<T>, InputError> {
        let ResolvedValues { combination, values } = self.resolve_values(settings)?;
        let manifests = self.select_manifests(combination)?;
        let variables = self.build_variables(deployer, settings, &values, VariableMode::Final);
        let mut checksum_inputs = ChecksumInputs::default();
        if manifests.iter().any(|manifest| !manifest.directives.checksum_keys.is_empty()) {
            let default_values = self.chart_settings.to_default_values();
            let baseline_variables = self.build_variables(deployer, settings, &default_values, VariableMode::Baseline);
            checksum_inputs.current = compute_data_digests(&manifests, &variables)?;
            checksum_inputs.baseline = compute_data_digests(&self.select_manifests(Some(0))?, &baseline_variables)?;
        }
        let mut output = render_with_variables(&manifests, &variables, |mut object, directives| {
            if !directives.checksum_keys.is_empty() {
                checksum_inputs.set_checksums(&mut object, &directives.checksum_keys);
            }
            map_object(object, directives)
        })?;
        for (definition, value) in self.chart_settings.definitions.iter().zip(&values) {
            if definition.is_secret && *value != definition.default_value {
                output.redactor.add_value(value.as_text());
            }
        }
        Ok(output)
    }

    /// Renders every variant of every manifest without cluster access, and returns each manifest with its result.
    /// Settings have their defaults. References to variables that have no value are not substituted.
    pub fn render_all_variants(&self, deployer: &Deployer) -> Result<(Vec<Manifest>, Vec<Value>), InputError> {
        self.validate_manifests(deployer)?;
        let settings = InheritedSettings::default();
        let values = self.chart_settings.to_default_values();
        let variables = self.build_variables(deployer, &settings, &values, VariableMode::Provisional);
        let mut manifests: Vec<Manifest> = self.manifests.iter().map(CompactManifest::to_manifest).collect();
        manifests.extend(self.chart_settings.variants.expand_manifests(&self.chart_settings.to_space())?);
        let mut objects = Vec::new();
        for manifest in manifests.iter().cloned().map(CompactManifest::from_manifest) {
            let result = render_manifest(&manifest, &variables, &mut SizeBudget::default(), &mut BTreeSet::new());
            objects.push(result.with_location(manifest.format_location())?);
        }
        Ok((manifests, objects))
    }

    /// Returns the errors that do not depend on the cluster, without retaining the rendered objects.
    pub fn validate_manifests(&self, deployer: &Deployer) -> Result<(), InputError> {
        let settings = InheritedSettings::default();
        let values = self.chart_settings.to_default_values();
        let variables = self.build_variables(deployer, &settings, &values, VariableMode::Provisional);
        render_with_variables(&self.select_manifests(Some(0))?, &variables, |_, _| ()).map(drop)
    }

    /// Returns the type, name, namespace and owners of each manifest, which suffice to set ownerReferences even if the
    /// full object cannot be rendered. Skips a manifest whose name has an unresolved variable and, while the values
    /// of the settings are unknown or invalid, a manifest that exists only for some values.
    pub fn render_outlines(&self, deployer: &Deployer, settings: &InheritedSettings) -> Vec<(Value, Directives)> {
        let combination = self.resolve_values(settings).ok().and_then(|resolved| resolved.combination);
        let variables = self.build_variables(deployer, settings, &[], VariableMode::Provisional);
        let mut size_budget = SizeBudget::default();
        let mut outlines = Vec::new();
        for manifest in self.select_manifests(combination).unwrap_or_default() {
            let mut outline = manifest.outline.to_value();
            if manifest.directives.is_verbatim
                || (substitute::substitute_variables(&mut outline, &variables, &mut size_budget).is_ok()
                    && !has_pending_name(&outline))
            {
                outlines.push((outline, manifest.directives.clone()));
            }
        }
        outlines
    }

    fn resolve_values(&self, settings: &InheritedSettings) -> Result<ResolvedValues, InputError> {
        match &settings.values {
            Some(supplied) => self.chart_settings.resolve_values(supplied),
            None if self.chart_settings.definitions.is_empty() => Ok(ResolvedValues::default()),
            None => reject!("the values of the settings are unknown"),
        }
    }

    fn select_manifests(&self, combination: Option<usize>) -> Result<Vec<Cow<'_, CompactManifest>>, InputError> {
        let variants = self.chart_settings.variants.select_manifests(&self.chart_settings.to_space(), combination)?;
        let variants = variants.into_iter().map(|manifest| Cow::Owned(CompactManifest::from_manifest(manifest)));
        Ok(self.manifests.iter().map(Cow::Borrowed).chain(variants).collect())
    }

    fn build_variables<'a>(
        &'a self,
        deployer: &'a Deployer,
        settings: &'a InheritedSettings,
        values: &'a [Value],
        mode: VariableMode,
    ) -> Variables<'a> {
        let environment = Environment::new(deployer, &settings.config.env, &self.process_env);
        Variables { declared: &self.declared_variables, deployer, settings, environment, values, mode }
    }
}

fn render_with_variables<T>(
    manifests: &[Cow<'_, CompactManifest>],
    variables: &Variables<'_>,
    map_object: impl Fn(Value, &Directives) -> T,
) -> Result<RenderOutput<T>, InputError> {
    let install_namespace = &variables.deployer.namespace;
    let mut output =
        RenderOutput { redactor: variables.build_redactor(), objects: Vec::new(), warnings: BTreeSet::new() };
    let mut origins = BTreeMap::new();
    let mut size_budget = SizeBudget::default();
    for manifest in manifests {
        let object = render_manifest(manifest, variables, &mut size_budget, &mut output.warnings)
            .map_err(|cause| InputError::from_location(manifest.format_location(), cause))?;
        let is_namespaced = Resource::find_builtin(object.get_api_version(), object.get_kind())
            .is_none_or(|resource| resource.is_namespaced);
        let id = ObjectId::from_object(&object).with_default_namespace(is_namespaced, install_namespace);
        if let Some(first_origin) = origins.insert(id, &manifest.origin) {
            reject!("{}: duplicate object; the first is at {first_origin}", manifest.format_location());
        }
        output.objects.push(map_object(object, &manifest.directives));
    }
    Ok(output)
}

fn compute_data_digests(
    manifests: &[Cow<'_, CompactManifest>],
    variables: &Variables<'_>,
) -> Result<DataDigests, InputError> {
    let mut digests = DataDigests::default();
    let mut size_budget = SizeBudget::default();
    for manifest in manifests.iter().filter(|manifest| manifest.id.has_data_keys()) {
        let result = render_manifest(manifest, variables, &mut size_budget, &mut BTreeSet::new());
        digests.add_object(&result.with_location(manifest.format_location())?);
    }
    Ok(digests)
}

/// Whether the `apiVersion`, `kind`, name or namespace of a provisionally rendered `object` has a variable reference.
pub fn has_pending_name(object: &Value) -> bool {
    get_identity_fields(object).iter().any(|field| references::iter_variable_names(field).next().is_some())
}

fn get_identity_fields(object: &Value) -> [&str; 4] {
    [object.get_api_version(), object.get_kind(), object.get_name(), object.get_namespace().unwrap_or_default()]
}

fn render_manifest(
    manifest: &CompactManifest,
    variables: &Variables<'_>,
    size_budget: &mut SizeBudget,
    warnings: &mut BTreeSet<String>,
) -> Result<Value, InputError> {
    let mut object = manifest.object.to_value();
    if !manifest.directives.is_verbatim {
        let unresolved = substitute::substitute_variables(&mut object, variables, size_budget)?;
        for name in unresolved.undeclared.iter().filter(|name| variables.deployer.find_env_entry(name).is_some()) {
            warnings.insert(format!(
                "${name} is not substituted, although the Deployment's env defines it; add --var {name} to replace it"
            ));
        }
        // A customer's list of env entries can repeat a name that the chart sets.
        if !variables.values.is_empty() {
            pod::remove_overridden_env(&mut object);
        }
        if unresolved.has_pending_structure {
            return Ok(object);
        }
    }
    check_name(&object).with_location("metadata")?;
    let is_in_install_namespace =
        object.get_namespace().is_none_or(|namespace| namespace == variables.deployer.namespace);
    let inheritance_warnings = inherit::inherit_settings(
        &mut object,
        &manifest.directives,
        variables.settings,
        variables.declared,
        is_in_install_namespace,
    )?;
    warnings.extend(inheritance_warnings.into_iter().map(|warning| format!("{}: {warning}", manifest.id)));
    Ok(object)
}

/// The name and namespace become URL path segments, where `.`, `..`, `/` and `%` would address another resource.
fn check_name(object: &Value) -> Result<(), InputError> {
    let is_path_segment = |text: &str| !["", ".", ".."].contains(&text) && !text.contains(['/', '%']);
    if !is_path_segment(object.get_name()) || !object.get_namespace().is_none_or(is_path_segment) {
        reject!("a name or namespace cannot be empty, '.' or '..', or contain '/' or '%'");
    }
    Ok(())
}
