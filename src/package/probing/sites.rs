//! The locations of slots in a template, and the encoding that the chart uses at each.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{
    object::{Json, ObjectId, edit_strings},
    render::references,
    values::slot::{self, Encoding, Expander, Slot},
};

/// The number of characters before a slot that identify its site. A longer prefix would distinguish the variants of a
/// one-line JSON document, each of which would then be probed.
const PREFIX_LENGTH: usize = 24;

/// A location of a slot that is the same in the variants of an object.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub slot: Slot,
    pub id: ObjectId,
    /// The keys of the field, without list indexes. For a splice, the field is the collection.
    pub path: Vec<String>,
    prefix: String,
}

/// A site, with the text around the slot.
#[derive(Debug, Clone)]
pub struct Occurrence {
    pub site: Site,
    pub text_before: String,
    pub text_after: String,
}

/// Calls `edit` for each slot in `text`, and returns `text` with the encodings that `edit` returns.
fn edit_slots(text: &str, id: &ObjectId, path: &[&str], edit: &mut dyn FnMut(Occurrence) -> Encoding) -> String {
    let mut edited = String::new();
    let mut offset = 0;
    for segment in references::split_segments(text) {
        let source_text = segment.get_source_text();
        let (text_before, rest) = text.split_at(offset);
        offset += source_text.len();
        let Some(slot) = Slot::from_reference(source_text) else {
            edited += source_text;
            continue;
        };
        let line = text_before.rsplit('\n').next().unwrap_or_default();
        let prefix = line.chars().rev().take(PREFIX_LENGTH).collect();
        let site = Site { slot, id: id.clone(), path: path.iter().map(|key| (*key).to_owned()).collect(), prefix };
        let occurrence = Occurrence {
            site,
            text_before: text_before.to_owned(),
            text_after: rest.trim_prefix(source_text).to_owned(),
        };
        edited += &Slot { encoding: edit(occurrence), ..slot }.to_reference();
    }
    edited
}

pub fn list_occurrences(template: &Value) -> Vec<Occurrence> {
    let id = ObjectId::from_object(template);
    let mut occurrences = Vec::new();
    let mut stack = vec![(Vec::new(), template)];
    while let Some((path, value)) = stack.pop() {
        let splice_keys = value.iter_fields().map(|(key, _)| key.as_str());
        for text in splice_keys.chain([value.as_text()]).filter(|text| text.contains(slot::SLOT_PREFIX)) {
            edit_slots(text, &id, &path, &mut |occurrence| {
                occurrences.push(occurrence);
                Encoding::Raw
            });
        }
        stack.extend(value.as_items().iter().map(|item| (path.clone(), item)));
        stack.extend(value.iter_fields().map(|(key, field)| ([path.as_slice(), &[key.as_str()]].concat(), field)));
    }
    occurrences
}

/// The encodings that are consistent with every rendering so far, by site. Plain samples cannot distinguish most
/// encodings, so each probe narrows the candidates.
#[derive(Debug, Default)]
pub struct SiteEncodings(BTreeMap<Site, BTreeSet<Encoding>>);

impl SiteEncodings {
    /// Adds `site` with every encoding that gives the same text for `samples` as the site's own.
    pub fn add_site(&mut self, site: &Site, samples: &[Value]) {
        let encoding = site.slot.encoding;
        let is_equivalent =
            |other: &Encoding| samples.iter().all(|value| other.encode_text(value) == encoding.encode_text(value));
        if encoding.is_text() && !self.0.contains_key(site) {
            let candidates = samples.first().map_or_default(Encoding::list_text_encodings);
            self.0.insert(site.clone(), candidates.into_iter().filter(is_equivalent).collect());
        }
    }

    pub fn get_encoding(&self, site: &Site) -> Encoding {
        self.0.get(site).and_then(BTreeSet::first).copied().unwrap_or(site.slot.encoding)
    }

    /// Returns `template` with the preferred encoding at each site.
    pub fn apply_encodings(&self, template: &Value) -> Value {
        let id = ObjectId::from_object(template);
        let mut encoded = template.clone();
        edit_strings(&mut encoded, &mut |path, text| {
            text.contains(slot::SLOT_PREFIX)
                .then(|| edit_slots(text, &id, path, &mut |found| self.get_encoding(&found.site)))
        });
        encoded
    }

    /// Discards the encodings that contradict `rendered`, which is Helm's result for `values`.
    pub fn narrow_encodings(&mut self, template: &Value, rendered: &Value, values: &[Value]) {
        let id = ObjectId::from_object(template);
        // Expand the splices first, so that list indexes correspond.
        let mut spliced = template.clone();
        if (Expander { values, expand_text: &mut |_, text| Ok(text.into()) }).expand_object(&mut spliced).is_err() {
            return;
        }
        let mut stack = vec![(Vec::new(), &spliced, rendered)];
        while let Some((path, value, rendered_value)) = stack.pop() {
            if value.as_text().contains(slot::SLOT_PREFIX) {
                let mut occurrences = Vec::new();
                edit_slots(value.as_text(), &id, &path, &mut |occurrence| {
                    occurrences.push(occurrence);
                    Encoding::Raw
                });
                let matches = self.match_text(&occurrences, rendered_value.as_text(), values);
                self.0.extend(matches.unwrap_or_default());
            }
            let item_pairs = value.as_items().iter().zip(rendered_value.as_items());
            stack.extend(item_pairs.map(|(item, rendered_item)| (path.clone(), item, rendered_item)));
            for (key, field) in value.iter_fields() {
                stack.push(([path.as_slice(), &[key.as_str()]].concat(), field, &rendered_value[key]));
            }
        }
    }

    /// Returns the encodings with which the slots of one string yield `rendered`, or `None` if there are none.
    fn match_text(
        &self,
        occurrences: &[Occurrence],
        rendered: &str,
        values: &[Value],
    ) -> Option<Vec<(Site, BTreeSet<Encoding>)>> {
        let mut rest = rendered.strip_prefix(&occurrences.first()?.text_before)?;
        let mut matches = Vec::new();
        for (index, Occurrence { site, text_after, .. }) in occurrences.iter().enumerate() {
            let next = occurrences.get(index + 1);
            let next_length = next.map_or(0, |next| next.site.slot.to_reference().len() + next.text_after.len());
            let literal = text_after.get(..text_after.len().checked_sub(next_length)?)?;
            let value = values.get(site.slot.setting_index)?;
            let candidates = self.0.get(site)?;
            let mut texts = candidates.iter().map(|encoding| encoding.encode_text(value) + literal);
            let text = texts.find(|text| if next.is_some() { rest.starts_with(text) } else { rest == text })?;
            let is_consistent = |encoding: &Encoding| encoding.encode_text(value) + literal == text;
            matches.push((site.clone(), candidates.iter().copied().filter(is_consistent).collect()));
            rest = rest.strip_prefix(&text)?;
        }
        Some(matches)
    }
}
