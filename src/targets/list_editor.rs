//! Adds entries to one list and removes them, and updates the list's records.

use super::{
    Target,
    added::{AddedEntry, AddedTolerations},
    admitted::AdmittedEntry,
    edit::contains_ignoring_seconds,
    insertion::find_insertion_index,
    request::TolerationRequest,
};
use crate::toleration::Toleration;

/// The working copy of one list and its annotations. The copy is discarded unless the entire list can be written.
pub struct ListEditor<'a> {
    pub list_name: &'a str,
    pub tolerations: Vec<Toleration>,
    pub added: AddedTolerations,
    /// The entries that policies have added to this list, each with its annotation key.
    pub admitted: Vec<(String, AdmittedEntry)>,
    /// The entries that the writer's policies add to this list.
    pub enforced: Vec<Toleration>,
}

impl ListEditor<'_> {
    /// Returns the entries that belong to neither the owner nor this writer: the initial entries, and the entries of
    /// other writers' policies. Such an entry can be removed at any time, so a writer that also requests it must be
    /// recorded.
    fn list_foreign_entries(&self, request: &TolerationRequest) -> Vec<Toleration> {
        let foreign_admitted = self.admitted.iter().filter(|(_, admitted)| !admitted.is_written_for(request));
        let initial = self.added.initial_entries.get(self.list_name).into_iter().flatten();
        initial.chain(foreign_admitted.map(|(_, admitted)| &admitted.toleration)).cloned().collect()
    }

    pub fn mark_admitted_entries(&mut self) {
        for entry in self.added.entries.iter_mut().filter(|entry| entry.list_name == self.list_name) {
            entry.is_admitted |= contains_ignoring_seconds(&self.enforced, &entry.toleration)
                || self
                    .admitted
                    .iter()
                    .any(|(_, admitted)| admitted.toleration.matches_ignoring_seconds(&entry.toleration));
        }
    }

    /// Stops tracking the patched entries that the owner has applied. A patch made this program the list's field
    /// manager, so an entry in a later apply by the owner must come from the owner's source.
    pub fn transfer_entries_to_owner(&mut self) {
        let previous_count = self.added.entries.len();
        self.added.entries.retain(|entry| {
            entry.list_name != self.list_name
                || entry.is_admitted
                || !contains_ignoring_seconds(&self.tolerations, &entry.toleration)
        });
        if self.added.entries.len() < previous_count {
            self.added.initial_entries.remove(self.list_name);
        }
    }

    /// Removes the records of the entries that `request` releases, and returns those entries.
    pub fn release_entries(&mut self, request: &TolerationRequest) -> Vec<Toleration> {
        let mut released = Vec::new();
        self.admitted.retain(|(_, admitted)| {
            let is_released = request.can_remove_for_writer(admitted.get_writer(), admitted.deployer.as_ref())
                && request.should_release(&admitted.toleration, false);
            if is_released {
                released.push(admitted.toleration.clone());
            }
            !is_released
        });
        let foreign_entries = self.list_foreign_entries(request);
        let is_removable_writer =
            |writer: &String| request.can_remove_for_writer(writer, self.added.deployers.get(writer));
        self.added.entries.retain_mut(|entry| {
            if entry.list_name != self.list_name || !entry.writers.iter().any(is_removable_writer) {
                return true;
            }
            // If the owner has changed `tolerationSeconds` since the patch, the entry belongs to the owner.
            if !self.tolerations.contains(&entry.toleration)
                && contains_ignoring_seconds(&self.tolerations, &entry.toleration)
            {
                return false;
            }
            let is_shared =
                !entry.writers.iter().all(is_removable_writer) || foreign_entries.contains(&entry.toleration);
            if request.should_release(&entry.toleration, is_shared) {
                entry.writers.retain(|writer| !is_removable_writer(writer));
                released.push(entry.toleration.clone());
            }
            !entry.writers.is_empty()
        });
        released
    }

    pub fn remove_entries(&mut self, request: &TolerationRequest) {
        let released = self.release_entries(request);
        let mut excluded = self.added.initial_entries.get(self.list_name).cloned().unwrap_or_default();
        for toleration in released {
            let is_requested = self
                .added
                .entries
                .iter()
                .any(|entry| entry.list_name == self.list_name && entry.toleration == toleration)
                || self.admitted.iter().any(|(_, admitted)| admitted.toleration == toleration);
            if !is_requested
                && !excluded.contains(&toleration)
                && let Some(index) = self.tolerations.iter().rposition(|present| *present == toleration)
            {
                self.tolerations.remove(index);
                excluded.push(toleration);
            }
        }
    }

    /// Sets the initial entries from `target.start_with` or from a previous edit, and returns false if neither exists.
    /// The entries must be explicit, because a non-empty list often overrides the owner's built-in tolerations.
    pub fn initialize_list(&mut self, target: &Target) -> bool {
        let previous = self.added.initial_entries.get(self.list_name).cloned();
        let Some(initial) = target
            .start_with
            .clone()
            .or(previous)
            .or_else(|| self.added.created_lists.contains(self.list_name).then(Vec::new))
        else {
            return false;
        };
        self.tolerations.clone_from(&initial);
        self.added.initial_entries.insert(self.list_name.to_owned(), initial);
        true
    }

    /// An initial entry does not count, because it is removed together with the last added entry.
    fn is_already_tolerated(&self, requested: &Toleration) -> bool {
        let mut initial_entries = self.added.initial_entries.get(self.list_name).into_iter().flatten();
        requested.is_effective_in(&self.tolerations) && !initial_entries.any(|entry| entry.covers_toleration(requested))
    }

    /// Moves each requested entry that a patch or a policy has added before the entries that shorten it. Returns the
    /// moved entries.
    pub fn reorder_entries(&mut self, request: &TolerationRequest) -> Vec<Toleration> {
        let mut reordered = Vec::new();
        for requested in &request.requested {
            let is_tracked = self.admitted.iter().any(|(_, admitted)| admitted.toleration == *requested)
                || self
                    .added
                    .entries
                    .iter()
                    .any(|entry| entry.list_name == self.list_name && entry.toleration == *requested);
            if is_tracked
                && !requested.is_effective_in(&self.tolerations)
                && let Some(current_index) = self.tolerations.iter().position(|present| present == requested)
                && let index = find_insertion_index(&self.tolerations, requested)
                && index < current_index
            {
                self.tolerations[index..=current_index].rotate_right(1);
                reordered.push(requested.clone());
            }
        }
        reordered
    }

    pub fn add_entries(&mut self, request: &TolerationRequest) {
        let writer = request.get_writer();
        let foreign_entries = self.list_foreign_entries(request);
        for requested in
            request.requested.iter().filter(|requested| !contains_ignoring_seconds(&self.enforced, requested))
        {
            let present = self.tolerations.iter().find(|present| present.matches_ignoring_seconds(requested)).cloned();
            if present.is_none() && self.is_already_tolerated(requested) {
                continue;
            }
            let mut recorded = self.added.entries.iter_mut();
            if let Some(entry) = recorded
                .find(|entry| entry.list_name == self.list_name && entry.toleration.matches_ignoring_seconds(requested))
            {
                entry.writers.insert(writer.to_owned());
                if present.is_none() {
                    let index = find_insertion_index(&self.tolerations, &entry.toleration);
                    self.tolerations.insert(index, entry.toleration.clone());
                }
                continue;
            }
            if present.is_none() || contains_ignoring_seconds(&foreign_entries, requested) {
                if present.is_none() {
                    self.tolerations.insert(find_insertion_index(&self.tolerations, requested), requested.clone());
                }
                let toleration = present.unwrap_or_else(|| requested.clone());
                self.added.entries.push(AddedEntry {
                    list_name: self.list_name.to_owned(),
                    toleration,
                    writers: [writer.to_owned()].into(),
                    is_admitted: false,
                });
            }
        }
    }

    /// Clears a list that has only initial entries. If the list has any other entry, the initial entries are retained,
    /// because they still replace the owner's built-in tolerations.
    pub fn clear_unused_initial_entries(&mut self) {
        if let Some(initial) = self.added.initial_entries.get(self.list_name)
            && !self.added.entries.iter().any(|entry| entry.list_name == self.list_name)
            && self.tolerations.iter().all(|entry| initial.contains(entry))
        {
            self.tolerations.clear();
        }
    }
}
