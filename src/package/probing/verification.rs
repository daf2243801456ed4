//! Compares the templates with Helm for the probes of one setting, and restricts the setting to what matches.

use std::{collections::BTreeSet, rc::Rc};

use serde_json::Value;

use super::{
    comparisons::Comparisons,
    placement,
    prober::{CombinationResult, Prober, Template},
    probes::{self, Consequence, Probe},
    sites::{Occurrence, Site, SiteEncodings},
};
use crate::{
    error::{InputError, reject},
    manifest::directives::Directives,
    package::bundle::sources::RenderedObject,
    render::substitute::expand_slots,
    values::{
        definition::{Case, SettingDefinition},
        restriction::Restriction,
        slot::is_empty,
    },
};

#[derive(Debug, Default)]
pub struct Verdict {
    pub restrictions: Vec<Restriction>,
    /// The values that need variants of their own. The combinations must then be rendered again.
    pub new_cases: Vec<Value>,
    pub is_secret: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum ProbeOutcome {
    Equal,
    Different,
    /// The chart rejects the value.
    Rejected,
    /// A restriction excludes the value, so it says nothing about similar values.
    Skipped,
}

/// The values of the other settings during a probe.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ProbeContext {
    combination: usize,
    /// Selects the second samples, most of which are defaults.
    uses_defaults: bool,
}

pub struct SettingVerifier<'a, 'b> {
    pub prober: &'a mut Prober<'b>,
    pub combinations: &'a [CombinationResult],
    pub encodings: &'a mut SiteEncodings,
    pub setting_index: usize,
}

impl<'a> SettingVerifier<'a, '_> {
    fn get_definition(&self) -> &SettingDefinition {
        &self.prober.settings[self.setting_index].definition
    }

    fn iter_occurrences(&self, result: &'a CombinationResult) -> impl Iterator<Item = &'a Occurrence> + use<'a> {
        let setting_index = self.setting_index;
        let occurrences = result.iter().flatten().flat_map(|template| &template.occurrences);
        occurrences.filter(move |occurrence| occurrence.site.slot.setting_index == setting_index)
    }

    /// The outer error is a failure to run Helm. The inner error is the reason for rejecting the setting.
    pub fn verify_setting(&mut self, comparisons: &Comparisons) -> Result<Result<Verdict, InputError>, InputError> {
        let mut verdict = Verdict { restrictions: self.get_definition().restrictions.clone(), ..Verdict::default() };
        if let Err(reason) = self.check_effect(comparisons) {
            return Ok(Err(reason));
        }
        let setting = &self.prober.settings[self.setting_index];
        if !setting.has_other_case() {
            return Ok(Ok(verdict));
        }
        for pattern in comparisons.patterns.iter().filter(|_| setting.samples[0].is_string()) {
            // The probes are verified only on the side of the pattern on which the samples are.
            let restrictions = [Restriction::Pattern(pattern.clone()), Restriction::NotPattern(pattern.clone())];
            verdict
                .restrictions
                .extend(restrictions.into_iter().filter(|restriction| restriction.allows_value(&setting.samples[0])));
        }
        let mut pending_probes = probes::list_probes(
            &setting.definition,
            &[setting.samples[0].clone(), setting.spare_sample.clone()],
            comparisons,
        );
        let contexts = self.select_contexts();
        while !pending_probes.is_empty() {
            let probes = std::mem::take(&mut pending_probes);
            let outcomes = self.run_probes(&probes, &contexts, &verdict.restrictions)?;
            for (probe, outcome) in probes.into_iter().zip(outcomes) {
                let consequence = match (outcome, probe.error_consequence) {
                    (ProbeOutcome::Equal, _) => continue,
                    (ProbeOutcome::Rejected, Some(consequence)) => consequence,
                    _ => probe.consequence,
                };
                match consequence {
                    Consequence::Split(narrower_probes) => pending_probes.extend(narrower_probes),
                    Consequence::Restrict(Restriction::MinLength(_) | Restriction::MaxLength(_))
                        if outcome == ProbeOutcome::Skipped => {}
                    Consequence::Restrict(restriction) => {
                        self.add_restriction(&mut verdict, restriction, outcome == ProbeOutcome::Different);
                    }
                    Consequence::AddCase if outcome != ProbeOutcome::Skipped => verdict.new_cases.push(probe.value),
                    Consequence::Reject(reason) if outcome == ProbeOutcome::Different => {
                        return Ok(Err(InputError::new(reason)));
                    }
                    Consequence::AddCase | Consequence::Reject(_) => {}
                }
            }
        }
        // The vendor's choices are neither secret nor a risk to the text around them.
        if !self.get_definition().choices.is_empty() {
            return Ok(Ok(verdict));
        }
        let is_number = self.prober.settings[self.setting_index].samples[0].is_number();
        for occurrence in self.combinations.iter().flat_map(|result| self.iter_occurrences(result)) {
            verdict.is_secret |=
                occurrence.site.id.is_secret() && occurrence.site.path.first().is_some_and(|key| key != "metadata");
            if is_number {
                continue;
            }
            for restriction in
                placement::list_site_restrictions(occurrence, self.encodings.get_encoding(&occurrence.site))
            {
                self.add_restriction(&mut verdict, restriction, false);
            }
        }
        Ok(Ok(verdict))
    }

    /// Unless a difference `is_proven`, a restriction is waived if the vendor's own default or examples violate it.
    fn add_restriction(&self, verdict: &mut Verdict, restriction: Restriction, is_proven: bool) {
        let definition = self.get_definition();
        let ordinary_default = (definition.cases.first() == Some(&Case::Other)).then_some(&definition.default_value);
        let is_waived = definition
            .examples
            .iter()
            .chain(ordinary_default.filter(|value| !is_empty(value)))
            .any(|value| !restriction.allows_value(value));
        if (is_proven || !is_waived) && !verdict.restrictions.contains(&restriction) {
            verdict.restrictions.push(restriction);
        }
    }

    fn check_effect(&self, comparisons: &Comparisons) -> Result<(), InputError> {
        let mut has_slot = false;
        for occurrence in self.combinations.iter().flat_map(|result| self.iter_occurrences(result)) {
            placement::check_placement(occurrence)?;
            has_slot = true;
        }
        let is_verbatim = |template: &&Rc<Template>| {
            !template.occurrences.is_empty()
                && Directives::from_manifest(&template.rendered.object).is_ok_and(|directives| directives.is_verbatim)
        };
        let mut verbatim_occurrences =
            self.combinations.iter().flatten().flatten().filter(is_verbatim).flat_map(|template| &template.occurrences);
        if let Some(occurrence) = verbatim_occurrences.find(|found| found.site.slot.setting_index == self.setting_index)
        {
            reject!("{} disables substitution; list the allowed values as PATH=CHOICE,...", occurrence.site.id);
        }
        let space = self.prober.to_space();
        let differs_from_default = |(combination, result): (usize, &CombinationResult)| match (
            result,
            self.combinations.get(space.with_case(combination, self.setting_index, 0)),
        ) {
            (Ok(templates), Some(Ok(others))) => !iter_objects(templates).eq(iter_objects(others)),
            (result, _) => result.is_ok(),
        };
        let has_variants = self.combinations.iter().enumerate().any(differs_from_default);
        let has_other_case = self.prober.settings[self.setting_index].has_other_case();
        if has_other_case && !has_slot && (has_variants || !comparisons.equal_texts.is_empty()) {
            let texts: Vec<&str> = comparisons.equal_texts.iter().map(String::as_str).collect();
            reject!(
                "the chart tests it but writes it nowhere; list the allowed values as PATH=CHOICE,..., such as {}",
                if texts.is_empty() { "true,false".to_owned() } else { texts.join(",") }
            );
        }
        if !has_slot && !has_variants {
            reject!(
                "it has no effect on the manifests; check its spelling, and enable the feature that uses it with --set or --setting"
            );
        }
        if has_other_case && comparisons.is_version {
            reject!("the chart compares it with other versions; list the allowed values as PATH=CHOICE,...");
        }
        if has_other_case && comparisons.is_field_read {
            reject!("the chart reads individual fields of it; expose those values instead");
        }
        Ok(())
    }

    /// Returns the combinations in which to probe: the first, the last, and enough others to include every site.
    fn select_contexts(&self) -> BTreeSet<ProbeContext> {
        let is_candidate = |(combination, result): &(usize, &CombinationResult)| {
            result.is_ok() && *self.prober.get_case(*combination, self.setting_index) == Case::Other
        };
        let list_sites =
            |(combination, result)| (combination, self.iter_occurrences(result).map(|found| &found.site).collect());
        let candidates: Vec<(usize, BTreeSet<&Site>)> =
            self.combinations.iter().enumerate().filter(is_candidate).map(list_sites).collect();
        let mut contexts = BTreeSet::new();
        let mut covered_sites: BTreeSet<&Site> = BTreeSet::new();
        let mut selected = vec![(candidates.first(), true), (candidates.last(), false)];
        while let [(Some(_), _), ..] = selected[..] {
            for (candidate, uses_defaults) in selected {
                let Some((combination, sites)) = candidate else { continue };
                contexts.insert(ProbeContext { combination: *combination, uses_defaults });
                covered_sites.extend(sites);
            }
            let uncovered = candidates.iter().filter(|(_, sites)| !sites.is_subset(&covered_sites));
            selected = vec![(uncovered.max_by_key(|(_, sites)| sites.difference(&covered_sites).count()), false)];
        }
        contexts
    }

    fn run_probes(
        &mut self,
        probes: &[Probe],
        contexts: &BTreeSet<ProbeContext>,
        restrictions: &[Restriction],
    ) -> Result<Vec<ProbeOutcome>, InputError> {
        let cases = self.get_definition().cases.clone();
        let has_case = |probe: &Probe| cases.contains(&Case::Equal(probe.value.clone()));
        let is_allowed = |probe: &Probe| restrictions.iter().all(|restriction| restriction.allows_value(&probe.value));
        let mut outcomes: Vec<ProbeOutcome> = probes
            .iter()
            .map(|probe| if has_case(probe) || is_allowed(probe) { ProbeOutcome::Equal } else { ProbeOutcome::Skipped })
            .collect();
        for ProbeContext { combination, uses_defaults } in contexts {
            let Some(Ok(templates)) = self.combinations.get(*combination) else { continue };
            let indexes: Vec<usize> = (0..probes.len())
                .filter(|index| outcomes[*index] == ProbeOutcome::Equal && !has_case(&probes[*index]))
                .collect();
            let mut value_sets = vec![self.prober.select_values(*combination, *uses_defaults); indexes.len()];
            for (values, index) in value_sets.iter_mut().zip(&indexes) {
                values[self.setting_index] = probes[*index].value.clone();
            }
            let override_sets: Vec<_> = value_sets.iter().map(|values| self.prober.to_overrides(values)).collect();
            for ((index, values), rendering) in
                indexes.into_iter().zip(&value_sets).zip(self.prober.helm.render_all(&override_sets)?)
            {
                outcomes[index] = match rendering {
                    Ok(objects) if self.matches_rendering(templates, &objects, values) => ProbeOutcome::Equal,
                    // Text that breaks the chart's YAML is a difference, and not a result of the chart's validation.
                    Err(message) if !message.contains("YAML parse error") => ProbeOutcome::Rejected,
                    _ => ProbeOutcome::Different,
                };
            }
        }
        Ok(outcomes)
    }

    fn matches_rendering(
        &mut self,
        templates: &[Rc<Template>],
        objects: &[Rc<RenderedObject>],
        values: &[Value],
    ) -> bool {
        let mut is_equal = templates.len() == objects.len();
        for (template, rendered) in templates.iter().zip(objects) {
            let object = &template.rendered.object;
            if template.occurrences.is_empty() {
                is_equal &= Rc::ptr_eq(&template.rendered, rendered) || *object == rendered.object;
                continue;
            }
            self.encodings.narrow_encodings(object, &rendered.object, values);
            let mut expanded = self.encodings.apply_encodings(object);
            is_equal &= expand_slots(&mut expanded, values).is_ok() && expanded == rendered.object;
        }
        is_equal
    }
}

fn iter_objects(templates: &[Rc<Template>]) -> impl Iterator<Item = &Value> {
    templates.iter().map(|template| &template.rendered.object)
}
