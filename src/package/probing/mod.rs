//! Finds the effect of a chart's values by rendering the chart with different values, so that the sidecar can reproduce
//! Helm's result without Helm.
//!
//! 1. [`requests`] gives each setting its type and its *cases*: one for each boolean or choice, or one for all
//!    values.
//! 2. `prober` renders every combination of cases twice, with two `samples` for the other values. `alignment` turns
//!    the differences into slots.
//! 3. `verification` compares the result with Helm's for each of the `probes`. A difference selects another encoding,
//!    adds a case, restricts the values that the sidecar accepts, or rejects the setting.
//! 4. `assembly` groups the templates into the variants of each object.

mod alignment;
mod assembly;
mod chart_source;
mod comparisons;
pub mod env_guard;
mod helm;
mod placement;
mod prober;
mod probes;
pub mod requests;
mod samples;
mod sites;
mod verification;

use serde_json::Value;

use self::{
    chart_source::ChartSource,
    comparisons::TemplateActions,
    env_guard::EnvVariable,
    helm::{Checksums, HelmRunner, Overrides},
    prober::{CombinationResult, ProbedSetting, Prober},
    requests::SettingRequest,
    sites::SiteEncodings,
    verification::SettingVerifier,
};
use super::{
    bundle::sources::{self, RenderedObject},
    input::chart::Release,
    manifests::hooks,
};
use crate::{
    error::{InputError, reject},
    object::{Json, ObjectId, keys},
    values::{
        ChartSettings,
        definition::{Case, SettingDefinition},
        restriction::Restriction,
    },
};

/// The limit on the values of one setting that a chart treats specially.
const MAX_CASES: usize = 16;

pub struct ProbedChart {
    pub objects: Vec<RenderedObject>,
    /// The variants are in `objects`.
    pub settings: ChartSettings,
    pub notes: Vec<String>,
}

pub fn probe_chart(
    release: &Release<'_>,
    requests: &[SettingRequest],
    variables: &[EnvVariable<'_>],
) -> Result<ProbedChart, InputError> {
    let settings = ChartSettings { secret_name: format!("{}-settings", release.name), ..ChartSettings::default() };
    let mut chart = ProbedChart { objects: Vec::new(), settings, notes: Vec::new() };
    if requests.is_empty() && variables.is_empty() {
        chart.objects = release.render_objects(&release.helm_flags)?;
        return Ok(chart);
    }
    let source = ChartSource::read(release.chart)?;
    let chart_values = source.compute_values(release)?;
    let actions = TemplateActions::new(source.iter_templates());
    let mut settings = Vec::new();
    let mut rejections = Rejections::default();
    for request in requests {
        match requests::build_definition(request, &source, &chart_values) {
            Ok(definition) => settings.push(build_probed_setting(definition, settings.len())),
            Err(reason) => rejections.add_rejection(&request.path, reason),
        }
        for EnvVariable { name, .. } in variables {
            if env_guard::find_referencing_values(&chart_values, name)
                .iter()
                .any(|(path, _)| request.path.contains(path))
            {
                rejections.add_rejection(&request.path, format!("its default has the variable {name}; remove either"));
            }
        }
    }
    rejections.check_empty()?;

    let required_settings = settings.iter().filter(|setting| setting.definition.is_required);
    let base_overrides: Overrides =
        required_settings.map(|setting| (setting.definition.path.clone(), setting.samples[0].clone())).collect();
    chart.objects =
        release.render_objects(&helm::build_arguments(&release.helm_flags, &base_overrides)).map_err(|error| {
            if base_overrides.is_empty() {
                error
            } else {
                InputError(format!(
                    "{error}\nIf the chart validates a required setting, pass a valid value with --setting-example"
                ))
            }
        })?;
    // Report an invalid manifest before the slow part.
    sources::group_objects_by_file(&chart.objects)?;
    let mut helm = HelmRunner::new(release, Checksums::from_objects(&chart.objects), false);
    for variable in variables {
        env_guard::check_variable(&mut helm, variable, &chart_values, &actions, &base_overrides)?;
    }
    let mut checksums = helm.checksums;
    if !settings.is_empty() {
        let mut prober = Prober::new(HelmRunner::new(release, checksums, true), settings);
        let (results, encodings) = probe_settings(&mut prober, &actions)?;
        // The pipeline reports the hooks that it omits.
        chart.objects.retain(|rendered| hooks::is_omitted_hook(&rendered.object, release.retained_hooks));
        chart.objects.extend(assembly::collect_variants(&results, &encodings)?);
        chart.settings.invalid_combinations = assembly::collect_invalid_combinations(&results, &prober.to_space());
        chart.settings.definitions = prober.settings.into_iter().map(|setting| setting.definition).collect();
        chart.notes = describe_settings(&chart.settings);
        chart.notes.push(format!(
            "verified {} combinations of the settings with {} runs of helm template",
            results.len(),
            prober.helm.count_runs()
        ));
        checksums = prober.helm.checksums;
    }
    for RenderedObject { object, .. } in &mut chart.objects {
        if let Some(annotation_keys) = checksums.varying_keys.get(&ObjectId::from_object(object)) {
            let key_list = annotation_keys.iter().map(String::as_str).collect::<Vec<_>>().join(",");
            object.set_annotation(&format!("{}checksums", keys::KEY_PREFIX), &key_list);
        }
    }
    Ok(chart)
}

/// Until its samples are selected, a setting has its default or, if it is required, a value that is probably valid.
fn build_probed_setting(definition: SettingDefinition, index: usize) -> ProbedSetting {
    let initial_value = match (definition.cases.first(), definition.examples.first()) {
        (Some(Case::Equal(value)), _) => value.clone(),
        _ if !definition.is_required => definition.default_value.clone(),
        (_, Some(example)) => example.clone(),
        _ => samples::list_sample_pairs(&definition, index).first().map_or(Value::Null, |pair| pair[0].clone()),
    };
    ProbedSetting::new(definition, initial_value)
}

/// Collects the reasons of all rejected settings, so that the vendor learns them from one run.
#[derive(Default)]
struct Rejections(Vec<String>);

impl Rejections {
    fn add_rejection(&mut self, path: impl std::fmt::Display, reason: impl std::fmt::Display) {
        self.0.push(format!("--setting {path}: {reason}"));
    }

    fn check_empty(&self) -> Result<(), InputError> {
        if self.0.is_empty() { Ok(()) } else { Err(InputError(self.0.join("\n"))) }
    }
}

fn probe_settings(
    prober: &mut Prober<'_>,
    actions: &TemplateActions<'_>,
) -> Result<(Vec<CombinationResult>, SiteEncodings), InputError> {
    let mut rejections = Rejections::default();
    for index in 0..prober.settings.len() {
        let SettingDefinition { path, choices, .. } = &prober.settings[index].definition;
        let comparisons = actions.find_comparisons(path)?;
        if choices.len() > 2
            && choices.iter().all(|choice| choice.as_str().is_some_and(|text| !comparisons.equal_texts.contains(text)))
        {
            prober.merge_choices(index)?;
        } else if prober.settings[index].has_other_case()
            && let Err(reason) = prober.select_samples(index)?
        {
            rejections.add_rejection(&prober.settings[index].definition.path, reason);
        }
    }
    rejections.check_empty()?;
    loop {
        let results = prober.render_combinations()?;
        if let Some(Err(message)) = results.first() {
            reject!("the chart rejects the default values of the settings: {message}");
        }
        let mut encodings = SiteEncodings::default();
        for occurrence in results.iter().flatten().flatten().flat_map(|template| &template.occurrences) {
            encodings.add_site(
                &occurrence.site,
                prober.settings.get(occurrence.site.slot.setting_index).map_or(&[], |setting| &setting.samples),
            );
        }
        let mut verdicts = Vec::new();
        for setting_index in 0..prober.settings.len() {
            let path = prober.settings[setting_index].definition.path.clone();
            let mut verifier =
                SettingVerifier { prober, combinations: &results, encodings: &mut encodings, setting_index };
            match verifier.verify_setting(&actions.find_comparisons(&path)?)? {
                Ok(verdict) if verdict.is_secret && path.to_string().contains(['\\', '/']) => {
                    rejections
                        .add_rejection(path, "it ends in a Secret, but is not a valid key of the settings Secret");
                }
                Ok(verdict)
                    if verdict.new_cases.len() + prober.settings[setting_index].definition.cases.len() > MAX_CASES
                        && !verdict.new_cases.is_empty() =>
                {
                    rejections.add_rejection(
                        path,
                        "the chart treats too many of its values specially; list the allowed values as PATH=CHOICE,...",
                    );
                }
                Ok(verdict) => verdicts.push(verdict),
                Err(reason) => rejections.add_rejection(path, reason),
            }
        }
        rejections.check_empty()?;
        let is_complete = verdicts.iter().all(|verdict| verdict.new_cases.is_empty());
        for (ProbedSetting { definition, .. }, verdict) in prober.settings.iter_mut().zip(verdicts) {
            definition.is_secret = verdict.is_secret;
            for case in verdict.new_cases.into_iter().map(Case::Equal) {
                if !definition.cases.contains(&case) {
                    definition.cases.push(case);
                }
            }
            if is_complete {
                definition.restrictions = verdict.restrictions;
            }
        }
        if is_complete {
            return Ok((results, encodings));
        }
    }
}

/// Whether other `restrictions` already exclude `text` anywhere in a value.
fn is_implied(text: &str, restrictions: &[Restriction]) -> bool {
    restrictions.iter().any(|restriction| matches!(restriction, Restriction::NoSubstring(part) if text.contains(part)))
}

fn describe_settings(settings: &ChartSettings) -> Vec<String> {
    let mut notes = Vec::new();
    for definition in &settings.definitions {
        let mut note = format!("exposed the {} {}", definition.value_type.as_str(), definition.path);
        if definition.is_secret {
            note += &format!(" as a key of the Secret {}", settings.secret_name);
        }
        let mut forbidden_characters = String::new();
        let mut limits = Vec::new();
        for restriction in &definition.restrictions {
            match restriction {
                Restriction::NoPrefix(text) | Restriction::NoSuffix(text)
                    if is_implied(text, &definition.restrictions) => {}
                Restriction::NoSubstring(text) if text.len() == 1 => forbidden_characters += text,
                _ => limits.push(restriction.to_string()),
            }
        }
        if !forbidden_characters.is_empty() {
            limits.push(format!("must not contain any of {forbidden_characters:?}"));
        }
        if !limits.is_empty() {
            note += &format!("; a value {}", limits.join("; "));
        }
        notes.push(note);
    }
    for invalid in &settings.invalid_combinations {
        notes.push(format!("the sidecar rejects the combinations for which the chart fails with: {}", invalid.message));
    }
    notes
}
