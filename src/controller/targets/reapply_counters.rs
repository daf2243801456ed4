//! The [`ReapplyCounter`] of each object name, for the current settings.

use std::collections::BTreeMap;

use crate::{
    object::{ObjectId, kinds::split_kind},
    plan::record::format_record_key,
    targets::reapply_counter::{ReapplyCounter, RevertMethod},
};

/// The maximum number of counters in the record, sized to fit well within the ConfigMap size limit.
const MAX_RECORDED_COUNTERS: usize = 1000;

#[derive(Debug, Default)]
pub struct ReapplyCounters {
    settings_digest: String,
    counters_by_key: BTreeMap<String, ReapplyCounter>,
}

fn parse_object_key(key: &str) -> Option<ObjectId> {
    let [kind, namespace, name] = key.split('/').collect::<Vec<_>>()[..] else { return None };
    let (kind, group) = split_kind(kind);
    let namespace = Some(namespace.to_owned()).filter(|namespace| !namespace.is_empty());
    Some(ObjectId {
        group: group.unwrap_or_default().to_owned(),
        kind: kind.to_owned(),
        namespace,
        name: name.to_owned(),
    })
}

impl ReapplyCounters {
    pub fn reset_on_settings_change(&mut self, settings_digest: String) {
        self.counters_by_key.retain(|_, counter| counter.settings_digest == settings_digest);
        self.settings_digest = settings_digest;
    }

    /// Loads the counters in `recorded` that match the current settings. An existing in-memory counter takes precedence.
    pub fn load_counters(&mut self, recorded: &BTreeMap<String, ReapplyCounter>) {
        for (key, counter) in recorded
            .iter()
            .filter(|(_, counter)| self.settings_digest.is_empty() || counter.settings_digest == self.settings_digest)
        {
            self.counters_by_key.entry(key.clone()).or_insert_with(|| counter.clone());
        }
    }

    /// Returns at most [`MAX_RECORDED_COUNTERS`] counters to store, preferring counters that have recorded a reapply.
    pub fn export_counters(
        &mut self,
        now: i64,
        is_matched: impl Fn(&ObjectId) -> bool,
    ) -> BTreeMap<String, ReapplyCounter> {
        // Retain every counter while `settings_digest` is unknown, because the objects may not have been listed yet.
        let is_retained = |key: &String, counter: &mut ReapplyCounter| {
            self.settings_digest.is_empty()
                || counter.is_recent(now)
                || parse_object_key(key).is_some_and(|id| is_matched(&id))
        };
        self.counters_by_key.retain(is_retained);
        let (reapplied, stable): (Vec<_>, Vec<_>) = self
            .counters_by_key
            .iter()
            .partition(|(_, counter)| !counter.reapplied_at.is_empty() || counter.exhausted_by.is_some());
        reapplied
            .into_iter()
            .chain(stable)
            .take(MAX_RECORDED_COUNTERS)
            .map(|(key, counter)| (key.clone(), counter.clone()))
            .collect()
    }

    pub fn get_settings_digest(&self) -> &str {
        &self.settings_digest
    }

    /// Returns the digest of the settings whose tolerations were last applied to `id`.
    pub fn get_applied_digest(&self, id: &ObjectId) -> Option<&str> {
        self.counters_by_key.get(&format_record_key(id)).map(|counter| counter.settings_digest.as_str())
    }

    pub fn get_counter_mut(&mut self, id: &ObjectId, uses_policy: bool) -> Option<&mut ReapplyCounter> {
        self.counters_by_key
            .get_mut(&format_record_key(id))
            .filter(|counter| counter.matches_settings(&self.settings_digest, uses_policy))
    }

    /// Records that the tolerations were applied to the object with `uid`. Returns whether `id` already had a counter,
    /// which makes the write a reapply.
    pub fn record_apply(&mut self, id: &ObjectId, uid: &str, uses_policy: bool, now: i64) -> bool {
        let is_reapply = if let Some(counter) = self.get_counter_mut(id, uses_policy) {
            counter.reapplied_at.push(now);
            true
        } else {
            let counter = ReapplyCounter::new(self.settings_digest.clone(), uses_policy, now);
            self.counters_by_key.insert(format_record_key(id), counter);
            false
        };
        if let Some(counter) = self.get_counter_mut(id, uses_policy) {
            uid.clone_into(&mut counter.uid);
            counter.uses_policy = uses_policy;
        }
        is_reapply
    }

    /// Iterates over the objects that their owner repeatedly recreates, which policies must exclude.
    pub fn iter_recreated_ids(&self) -> impl Iterator<Item = ObjectId> {
        let exhausted =
            self.counters_by_key.iter().filter(|(_, counter)| counter.exhausted_by == Some(RevertMethod::Recreates));
        exhausted.filter_map(|(key, _)| parse_object_key(key))
    }
}
