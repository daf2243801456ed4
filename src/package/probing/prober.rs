//! Renders every combination of the settings' cases, and derives the templates of each.

use std::{collections::HashMap, rc::Rc};

use serde_json::Value;

use super::{
    alignment,
    helm::{HelmRunner, Overrides, Rendering},
    placement,
    samples::{self, SamplePair},
    sites::{self, Occurrence},
};
use crate::{
    error::{InputError, reject},
    object::ObjectId,
    package::bundle::sources::RenderedObject,
    values::{
        definition::{Case, SettingDefinition, ValueType},
        variants::{CombinationSpace, MAX_COMBINATIONS},
    },
};

/// The number of combinations that are rendered before any is examined. It bounds the time until an error is reported.
const BATCH_SIZE: usize = 32;

pub struct ProbedSetting {
    pub definition: SettingDefinition,
    /// Null unless the setting has [`Case::Other`]. The second sample is the default if that has no case of its own,
    /// so that the default is verified in every combination.
    pub samples: SamplePair,
    /// The second sample to use if the default turns out to need its own case.
    pub spare_sample: Value,
}

impl ProbedSetting {
    pub fn new(definition: SettingDefinition, initial_value: Value) -> Self {
        Self { definition, samples: [initial_value.clone(), initial_value], spare_sample: Value::Null }
    }

    pub fn has_other_case(&self) -> bool {
        self.definition.cases.contains(&Case::Other)
    }

    /// Gives each choice its own case.
    fn separate_choices(&mut self) {
        let SettingDefinition { choices, default_value, is_required, cases, .. } = &mut self.definition;
        let other_choices = choices.iter().filter(|choice| *choice != default_value);
        *cases = (!*is_required)
            .then_some(&*default_value)
            .into_iter()
            .chain(other_choices)
            .cloned()
            .map(Case::Equal)
            .collect();
    }

    /// Gives the default or the choices their own cases. Returns false if they have them already.
    fn add_cases(&mut self) -> bool {
        if self.has_other_case() && !self.definition.choices.is_empty() {
            self.separate_choices();
            return true;
        }
        self.separate_default()
    }

    fn separate_default(&mut self) -> bool {
        let default_value = &self.definition.default_value;
        let is_sample =
            self.has_other_case() && self.samples[1] == *default_value && self.spare_sample != *default_value;
        if is_sample {
            self.definition.cases.insert(0, Case::Equal(default_value.clone()));
            self.samples[1] = self.spare_sample.clone();
        }
        is_sample
    }
}

/// One object of a combination, with slots where the samples were.
pub struct Template {
    pub rendered: Rc<RenderedObject>,
    pub occurrences: Vec<Occurrence>,
}

/// The templates of a combination, or the message with which the chart rejects the combination.
pub type CombinationResult = Result<Vec<Rc<Template>>, String>;

pub struct Prober<'a> {
    pub helm: HelmRunner<'a>,
    pub settings: Vec<ProbedSetting>,
    /// Keyed by the addresses of two aligned objects, which `helm` keeps allocated.
    templates: HashMap<[*const RenderedObject; 2], Rc<Template>>,
}

impl<'a> Prober<'a> {
    pub fn new(helm: HelmRunner<'a>, settings: Vec<ProbedSetting>) -> Self {
        Self { helm, settings, templates: HashMap::new() }
    }

    pub fn to_space(&self) -> CombinationSpace {
        CombinationSpace(self.settings.iter().map(|setting| setting.definition.cases.len()).collect())
    }

    pub fn get_case(&self, combination: usize, setting_index: usize) -> &Case {
        let cases = self.settings.get(setting_index).map_or(&[][..], |setting| &setting.definition.cases);
        cases.get(self.to_space().get_case(combination, setting_index)).unwrap_or(&Case::Other)
    }

    /// Returns the value of each setting in `combination`, with the first or the second samples.
    pub fn select_values(&self, combination: usize, uses_second_sample: bool) -> Vec<Value> {
        let select_value = |(index, setting): (usize, &ProbedSetting)| match self.get_case(combination, index) {
            Case::Equal(value) => value.clone(),
            Case::Other => setting.samples[usize::from(uses_second_sample)].clone(),
        };
        self.settings.iter().enumerate().map(select_value).collect()
    }

    pub fn to_overrides(&self, values: &[Value]) -> Overrides {
        let pairs = self.settings.iter().map(|setting| &setting.definition).zip(values);
        pairs
            .filter(|(definition, value)| definition.default_value != **value)
            .map(|(definition, value)| (definition.path.clone(), value.clone()))
            .collect()
    }

    /// Replaces the cases of a setting's choices with a slot, if the chart only writes the value, and to a location in
    /// which any value would be allowed. Otherwise each choice multiplies the number of combinations.
    pub fn merge_choices(&mut self, index: usize) -> Result<(), InputError> {
        let setting = &mut self.settings[index];
        setting.definition.cases = vec![Case::Other];
        let mut has_slot = false;
        if self.select_samples(index)?.is_ok() {
            let pair = self.settings[index].samples.clone();
            let contexts = self.list_sample_contexts()?;
            let templates = self.try_samples(index, &pair, &contexts)?.unwrap_or_default();
            let mut occurrences = templates.iter().flat_map(|template| &template.occurrences).peekable();
            has_slot =
                occurrences.peek().is_some() && occurrences.all(|found| placement::check_placement(found).is_ok());
        }
        if !has_slot {
            self.settings[index].separate_choices();
        }
        Ok(())
    }

    /// Returns the default values, and those with every boolean enabled. A chart commonly uses a value only while a
    /// feature is enabled.
    fn list_sample_contexts(&mut self) -> Result<Vec<Vec<Value>>, InputError> {
        let default_values = self.select_values(0, true);
        let mut enabled_values = default_values.clone();
        for (value, setting) in enabled_values.iter_mut().zip(&self.settings) {
            if setting.definition.value_type == ValueType::Boolean
                && setting.definition.cases.contains(&Case::Equal(true.into()))
            {
                *value = true.into();
            }
        }
        let mut contexts = vec![default_values];
        if self.helm.render(&self.to_overrides(&enabled_values))?.is_ok() {
            contexts.push(enabled_values);
        }
        Ok(contexts)
    }

    /// Selects the first samples for which the chart writes the value of one setting in a form that a slot reproduces.
    pub fn select_samples(&mut self, index: usize) -> Result<Result<(), String>, InputError> {
        let definition = self.settings[index].definition.clone();
        let contexts = self.list_sample_contexts()?;
        let has_ordinary_default = !definition.is_required && definition.cases.first() == Some(&Case::Other);
        let mut reasons = Vec::new();
        for pair in samples::list_sample_pairs(&definition, index) {
            let default_pair = [pair[0].clone(), definition.default_value.clone()];
            let is_default_sample = has_ordinary_default && self.try_samples(index, &default_pair, &contexts)?.is_ok();
            let result = if is_default_sample { Ok(Vec::new()) } else { self.try_samples(index, &pair, &contexts)? };
            if let Err(reason) = result {
                reasons.push(reason);
                continue;
            }
            let setting = &mut self.settings[index];
            setting.spare_sample = pair[1].clone();
            setting.samples = if has_ordinary_default { default_pair } else { pair };
            if has_ordinary_default && !is_default_sample {
                setting.separate_default();
            }
            return Ok(Ok(()));
        }
        // The chart has accepted the samples of a misalignment, so that reason is the more informative one.
        let reason = reasons.into_iter().min_by_key(|reason| matches!(reason, Mismatch::Rejected(_)));
        Ok(Err(reason.unwrap_or(Mismatch::Rejected("none satisfies the chart's schema".to_owned())).describe()))
    }

    fn try_samples(
        &mut self,
        index: usize,
        pair: &SamplePair,
        contexts: &[Vec<Value>],
    ) -> Result<Result<Vec<Rc<Template>>, Mismatch>, InputError> {
        let mut override_pairs = Vec::new();
        for context in contexts {
            override_pairs.push(pair.each_ref().map(|sample| {
                let mut values = context.clone();
                values[index] = sample.clone();
                self.to_overrides(&values)
            }));
        }
        let mut templates = Vec::new();
        for renderings in self.helm.render_pairs(&override_pairs)? {
            match align_renderings(&renderings, &[(index, pair)], &mut HashMap::new()) {
                Ok(aligned) => templates.extend(aligned),
                Err(mismatch) => return Ok(Err(mismatch)),
            }
        }
        Ok(Ok(templates))
    }

    /// Returns the result of each combination.
    pub fn render_combinations(&mut self) -> Result<Vec<CombinationResult>, InputError> {
        let mut results = Vec::new();
        loop {
            let combination_count = self.check_combination_count()?;
            if results.len() == combination_count {
                return Ok(results);
            }
            let build_pair =
                |combination| [false, true].map(|second| self.to_overrides(&self.select_values(combination, second)));
            let pairs: Vec<_> = (results.len()..combination_count).take(BATCH_SIZE).map(build_pair).collect();
            for renderings in self.helm.render_pairs(&pairs)? {
                let with_samples = self.settings.iter().enumerate().filter(|(_, setting)| setting.has_other_case());
                let samples: Vec<_> = with_samples.map(|(index, setting)| (index, &setting.samples)).collect();
                match (align_renderings(&renderings, &samples, &mut self.templates), renderings) {
                    (Ok(templates), _) => results.push(Ok(templates)),
                    (_, [Err(_), Err(message)]) => results.push(Err(message)),
                    (Err(mismatch), _) => {
                        self.resolve_mismatch(results.len(), &mismatch)?;
                        self.templates.clear();
                        results.clear();
                        break;
                    }
                }
            }
        }
    }

    fn check_combination_count(&self) -> Result<usize, InputError> {
        let combination_count = self.to_space().count_combinations();
        if combination_count > MAX_COMBINATIONS {
            let definitions =
                self.settings.iter().map(|setting| &setting.definition).filter(|definition| definition.cases.len() > 1);
            let factors: Vec<String> =
                definitions.map(|definition| format!("{} ({})", definition.path, definition.cases.len())).collect();
            reject!(
                "the settings have {combination_count} combinations, more than the limit of {MAX_COMBINATIONS}; expose fewer \
                 of those that multiply the count: {}. Customers can set resources, node selectors, affinity, priority \
                 classes, pull secrets and tolerations without any setting",
                factors.join(", ")
            );
        }
        Ok(combination_count)
    }

    /// Finds the setting that causes `mismatch`, and gives its default a case. Fails if that is not the cause.
    fn resolve_mismatch(&mut self, combination: usize, mismatch: &Mismatch) -> Result<(), InputError> {
        let context = [self.select_values(combination, true)];
        let description = self.describe_combination(combination);
        for index in 0..self.settings.len() {
            let samples = self.settings[index].samples.clone();
            if matches!(mismatch, Mismatch::Random(_)) || *self.get_case(combination, index) != Case::Other {
                continue;
            }
            if let Err(mismatch) = self.try_samples(index, &samples, &context)? {
                // A value that is random in this combination also differs between any two samples.
                let repeated = [self.to_overrides(&context[0]), self.to_overrides(&context[0])];
                let renderings = self.helm.render_pairs(&[repeated])?;
                if let Some(Err(random @ Mismatch::Random(_))) =
                    renderings.first().map(|pair| align_renderings(pair, &[], &mut HashMap::new()))
                {
                    return self.resolve_mismatch(combination, &random);
                }
                if self.settings[index].add_cases() {
                    return Ok(());
                }
                reject!(
                    "--setting {}: with {description}, {}",
                    self.settings[index].definition.path,
                    mismatch.describe()
                );
            }
        }
        let space = self.to_space();
        let index = (0..self.settings.len()).rfind(|index| space.get_case(combination, *index) > 0).unwrap_or(0);
        reject!("--setting {}: with {description}, {}", self.settings[index].definition.path, mismatch.describe())
    }

    fn describe_combination(&self, combination: usize) -> String {
        let mut terms = Vec::new();
        for (index, ProbedSetting { definition, .. }) in self.settings.iter().enumerate() {
            match self.get_case(combination, index) {
                case if definition.cases.first() == Some(case) => {}
                Case::Equal(value) => terms.push(format!("{}={value}", definition.path)),
                Case::Other => terms.push(format!("{} set", definition.path)),
            }
        }
        if terms.is_empty() { "the default values".to_owned() } else { terms.join(" and ") }
    }
}

/// Why two renderings have no common template.
enum Mismatch {
    /// Contains the chart's message.
    Rejected(String),
    /// Contains the location of the difference.
    Derived(String),
    Random(String),
}

impl Mismatch {
    fn describe(&self) -> String {
        match self {
            Self::Rejected(message) => {
                format!("the chart rejects the sample values ({message}); pass two valid values with --setting-example")
            }
            Self::Derived(location) => {
                format!("the chart computes {location} from it; list the allowed values as PATH=CHOICE,...")
            }
            Self::Random(location) => format!("the chart generates a random or time-dependent value in {location}"),
        }
    }
}

fn align_renderings(
    [first, second]: &[Rendering; 2],
    samples: &alignment::Samples<'_>,
    templates: &mut HashMap<[*const RenderedObject; 2], Rc<Template>>,
) -> Result<Vec<Rc<Template>>, Mismatch> {
    let first = first.as_ref().map_err(|message| Mismatch::Rejected(message.clone()))?;
    let second = second.as_ref().map_err(|message| Mismatch::Rejected(message.clone()))?;
    let build_mismatch = if samples.is_empty() { Mismatch::Random } else { Mismatch::Derived };
    if first.len() != second.len() {
        return Err(build_mismatch("the list of objects".to_owned()));
    }
    let mut aligned = Vec::new();
    for (first_object, second_object) in first.iter().zip(second) {
        let key = [Rc::as_ptr(first_object), Rc::as_ptr(second_object)];
        if let Some(template) = templates.get(&key) {
            aligned.push(template.clone());
            continue;
        }
        let mut template = Template { rendered: first_object.clone(), occurrences: Vec::new() };
        if !Rc::ptr_eq(first_object, second_object) {
            let id = ObjectId::from_object(&second_object.object);
            let object = alignment::align_values(&first_object.object, &second_object.object, samples)
                .map_err(|path| build_mismatch(format!("{} of {} {}", path.join("."), id.kind, id.name)))?;
            template.occurrences = sites::list_occurrences(&object);
            template.rendered = Rc::new(RenderedObject::new(first_object.file.clone(), object));
        }
        aligned.push(templates.entry(key).or_insert(Rc::new(template)).clone());
    }
    Ok(aligned)
}
