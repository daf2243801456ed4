//! Computes the edit to one target. An edit adds entries, and moves or removes only entries that a patch or policy added.

use serde_json::{Value, json};

use super::{
    ObjectSelection, Target,
    added::AddedTolerations,
    admitted::AdmittedEntry,
    insertion::admit_entry,
    list_editor::ListEditor,
    location::{ListSelector, TolerationList},
    managers,
    policy::Policy,
    request::{Removal, TolerationRequest},
    retention::EntryRetention,
};
use crate::{
    error::{InputError, reject},
    object::{Json, ObjectId, keys, owner::OwnerReference, pod},
    settings::claim::Claim,
    toleration::Toleration,
};

/// The inputs of [`compute_edit`] for one object.
#[derive(Debug, Clone, Copy)]
pub struct EditInput<'a> {
    pub object: &'a Value,
    /// The targets that match `object`.
    pub targets: &'a [Target],
    /// The writer's policies that apply to `object`.
    pub policies: &'a [Policy],
}

#[derive(Debug, Default)]
pub struct TargetEdit {
    /// The request body, without the entries that a policy will add. `None` if nothing is to be written.
    pub updated_object: Option<Value>,
    pub added: Vec<Toleration>,
    pub removed: Vec<Toleration>,
    /// The entries moved before an entry with a shorter `tolerationSeconds`.
    pub reordered: Vec<Toleration>,
    /// The requested entries that an earlier entry with a shorter `tolerationSeconds` overrides after the edit.
    pub overridden: Vec<Toleration>,
    /// The entries removed from the tracking annotations, but not from the list.
    pub untracked: Vec<Toleration>,
    /// The entries removed from the tracking annotation because the item that contains their list has changed or moved.
    pub moved: Vec<Toleration>,
    /// The entries whose removal was requested but that are retained, each with the reason.
    pub retained: Vec<(Toleration, EntryRetention)>,
    /// Whether a path with `?` or `*` matches no list.
    pub has_unmatched_field: bool,
    /// Why the object, or one of its lists, was skipped.
    pub skip_reasons: Vec<String>,
    /// The names of the lists that are absent or empty, and whose target has no initial entries.
    pub uninitialized_lists: Vec<String>,
    /// The lists that the edit changes, each with a flag that is true if the edit creates the list.
    pub changed_lists: Vec<(TolerationList, bool)>,
    /// The lists in which no entry depends on a patch. This program must not remain their field manager.
    pub unpatched_lists: Vec<TolerationList>,
}

/// `dropped_lists` names the lists that the API server is known not to store.
pub fn compute_edit(input: EditInput<'_>, request: &TolerationRequest, dropped_lists: &[String]) -> TargetEdit {
    let EditInput { object, targets, policies } = input;
    if let Some(reason) = find_skip_reason(object, request) {
        let skip_reasons = if is_expected_skip(input, request) { Vec::new() } else { vec![reason.to_owned()] };
        return TargetEdit { skip_reasons, ..TargetEdit::default() };
    }
    let recorded = AddedTolerations::from_object(object);
    let mut editor = ObjectEditor {
        object: object.clone(),
        added: recorded.clone(),
        request,
        policies,
        edit: TargetEdit::default(),
    };
    for target in targets {
        let lists = target.location.resolve_lists(object);
        editor.edit.has_unmatched_field |= lists.as_ref().is_ok_and(Vec::is_empty);
        let lists = lists.unwrap_or_else(|error| {
            editor.edit.skip_reasons.push(error.0);
            Vec::new()
        });
        for entry in editor.added.remove_moved_entries(&editor.object, &lists, target.location.selects_all_items()) {
            append_difference(&mut editor.edit.moved, &[entry.toleration], &[]);
        }
        for list in lists {
            let result = if dropped_lists.contains(&list.name) {
                Err(InputError::new("the API server drops this field; check its spelling"))
            } else {
                editor.edit_list(&list, target)
            };
            if let Err(error) = result {
                editor.edit.skip_reasons.push(format!("{}: {error}", list.name));
            }
        }
    }
    let ObjectEditor { object: mut after, mut added, mut edit, .. } = editor;
    if added != recorded || (after != *object && !added.entries.is_empty()) {
        if let Some(identity) = &request.deployer {
            // A sidecar of a previous release reads its successor's claim from the entry for its own lineage.
            for claim in added.deployers.values_mut().filter(|claim| identity.is_same_installation(claim)) {
                claim.clone_from(&identity.claim);
            }
            added.deployers.insert(identity.claim.lineage.clone(), identity.claim.clone());
        }
        added.write_annotation(&mut after);
    }
    let has_list_to_release = edit.unpatched_lists.iter().any(|list| managers::is_managed_by_own_patch(object, list));
    if after != *object || !edit.changed_lists.is_empty() || has_list_to_release {
        edit.updated_object = Some(after);
    }
    edit
}

/// Returns the reason why `object` cannot be a target. [`super::policy_spec`] implements the same rules in CEL.
pub fn find_skip_reason(object: &Value, request: &TolerationRequest) -> Option<&'static str> {
    let id = ObjectId::from_object(object);
    let is_own_deployer =
        request.deployer.as_ref().is_some_and(|identity| *object.get_metadata("uid") == identity.claim.uid);
    if id.is_kind("batch", "Job") {
        Some("the pod spec of a Job is not patched; target the object that creates the Job")
    } else if id.is_kind("apps", "ReplicaSet")
        && OwnerReference::list_from_object(object).iter().any(|owner| owner.is_kind("apps", "Deployment"))
    {
        Some("the owning Deployment would replace the patched ReplicaSet; target the Deployment")
    } else if is_own_deployer
        || (id.is_kind("apps", "Deployment")
            && pod::get_spec(object)["containers"].find_named_item(keys::PROGRAM_NAME).is_some())
    {
        Some("the Deployment is a deployer; set its tolerations in the Subscription or the config resource")
    } else if Claim::from_managed_object(object).is_some() {
        Some("a sidecar manages the object, and would revert the change")
    } else {
        None
    }
}

/// Whether skipping `input.object` is expected and is not reported. This sidecar's managed objects already inherit the
/// tolerations, and the name `*` also matches the objects of other sidecars.
fn is_expected_skip(input: EditInput<'_>, request: &TolerationRequest) -> bool {
    request.deployer.as_ref().is_some_and(|identity| {
        let is_named = input.targets.iter().any(|target| matches!(target.selection, ObjectSelection::Name(_)));
        Claim::from_managed_object(input.object)
            .is_some_and(|claim| request.is_own_writer(&claim.lineage, Some(&claim)))
            || (*input.object.get_metadata("uid") == identity.claim.uid && !is_named)
            || input.targets.iter().all(|target| target.selection == ObjectSelection::All)
    })
}

struct ObjectEditor<'a> {
    object: Value,
    added: AddedTolerations,
    request: &'a TolerationRequest,
    policies: &'a [Policy],
    edit: TargetEdit,
}

impl ObjectEditor<'_> {
    /// Two targets can select the same list, and `managedFields` is accurate only until the first edit of that list.
    fn is_unedited(&self, list: &TolerationList) -> bool {
        !self.edit.changed_lists.iter().any(|(changed, _)| changed.name == list.name)
    }

    fn edit_list(&mut self, list: &TolerationList, target: &Target) -> Result<(), InputError> {
        let is_pod_spec = target.location == ListSelector::PodSpec;
        let before = list.read_tolerations(&self.object)?;
        let admitted = if is_pod_spec { AdmittedEntry::list_from_object(&self.object) } else { Vec::new() };
        let policies = if is_pod_spec { self.policies } else { &[] };
        let enforced = policies.iter().flat_map(|policy| policy.record.tolerations.clone()).collect();
        let mut list_editor = ListEditor {
            list_name: &list.name,
            tolerations: before.clone(),
            added: self.added.clone(),
            admitted: admitted.clone(),
            enforced,
        };
        list_editor.mark_admitted_entries();
        let untracked =
            if self.request.is_untrack_only() { list_editor.release_entries(self.request) } else { Vec::new() };
        if self.is_unedited(list) && managers::is_applied_by_owner(&self.object, list) {
            list_editor.transfer_entries_to_owner();
        }
        // Kubernetes allows only additions to a Pod's tolerations.
        let is_pod = ObjectId::from_object(&self.object).is_kind("", "Pod");
        if !is_pod && !self.request.is_untrack_only() {
            list_editor.remove_entries(self.request);
        }
        if before.is_empty()
            && !is_pod_spec
            && !self.request.requested.is_empty()
            && !list_editor.initialize_list(target)
        {
            self.edit.uninitialized_lists.push(list.name.clone());
            return Ok(());
        }
        list_editor.add_entries(self.request);
        let reordered = if is_pod { Vec::new() } else { list_editor.reorder_entries(self.request) };
        list_editor.mark_admitted_entries();
        if !self.request.is_untrack_only() {
            list_editor.clear_unused_initial_entries();
        }
        let ListEditor { tolerations, mut added, admitted: retained_records, enforced, .. } = list_editor;

        let is_new = !list.is_present(&self.object);
        if tolerations != before {
            let mut object = self.object.clone();
            if tolerations.is_empty() && added.created_lists.contains(&list.name) {
                list.remove_list(&mut object);
            } else {
                list.write_tolerations(&mut object, &tolerations)?;
            }
            if is_new {
                added.created_lists.insert(list.name.clone());
            }
            let previous_managers = managers::list_foreign_managers(&object, list);
            if !previous_managers.is_empty() && added.entries.iter().any(|entry| entry.list_name == list.name) {
                added.managers.insert(list.name.clone(), previous_managers);
            }
            self.object = object;
        }
        for (key, _) in admitted.iter().filter(|record| !retained_records.contains(record)) {
            self.object.remove_path(&["metadata", "annotations", key]);
        }
        let mut admitted_list = tolerations.clone();
        for entry in &enforced {
            admit_entry(&mut admitted_list, entry, &before);
        }
        self.edit.record_precedence(&reordered, &admitted_list, self.request);
        if tolerations != before || admitted_list != before {
            append_difference(&mut self.edit.added, &admitted_list, &before);
            append_difference(&mut self.edit.removed, &before, &admitted_list);
            self.edit.changed_lists.push((list.clone(), is_new));
        }
        if !added
            .entries
            .iter()
            .any(|entry| entry.list_name == list.name && !contains_ignoring_seconds(&enforced, &entry.toleration))
        {
            self.edit.unpatched_lists.push(list.clone());
        }
        if added.entries.iter().any(|entry| entry.list_name == list.name)
            && let Some(fingerprint) = list.compute_fingerprint(&self.object)
        {
            added.fingerprints.insert(list.name.clone(), fingerprint);
        }
        self.added = added;
        append_difference(&mut self.edit.untracked, &untracked, &[]);
        if self.request.is_untrack_only() {
            return Ok(());
        }
        self.collect_retained_entries(list, admitted_list, &retained_records)
    }

    /// Adds each entry of `admitted_list` that the request removes to `edit.retained`, with the retention reason.
    fn collect_retained_entries(
        &mut self,
        list: &TolerationList,
        mut admitted_list: Vec<Toleration>,
        retained_records: &[(String, AdmittedEntry)],
    ) -> Result<(), InputError> {
        let is_pod = ObjectId::from_object(&self.object).is_kind("", "Pod");
        let Removal::Named(removal) = &self.request.removal else { return Ok(()) };
        admitted_list.retain(|entry| {
            removal.entries.iter().any(|pattern| pattern.matches_for_removal(entry))
                && !self.request.requested.contains(entry)
        });
        if is_pod && !admitted_list.is_empty() {
            reject!("Kubernetes forbids removing a toleration from a Pod; delete the Pod instead");
        }
        for toleration in admitted_list {
            let retention = match EntryRetention::from_records(&toleration, &list.name, &self.added, retained_records) {
                EntryRetention::ByOwner if self.edit.moved.contains(&toleration) => EntryRetention::Moved,
                retention => retention,
            };
            let retained_entry = (toleration, retention);
            if !self.edit.retained.contains(&retained_entry) {
                self.edit.retained.push(retained_entry);
            }
        }
        Ok(())
    }
}

pub fn contains_ignoring_seconds(tolerations: &[Toleration], entry: &Toleration) -> bool {
    tolerations.iter().any(|present| present.matches_ignoring_seconds(entry))
}

/// Appends to `destination` each of `entries` that is in neither `excluded` nor `destination`.
fn append_difference(destination: &mut Vec<Toleration>, entries: &[Toleration], excluded: &[Toleration]) {
    for entry in entries {
        if !excluded.contains(entry) && !destination.contains(entry) {
            destination.push(entry.clone());
        }
    }
}

pub fn format_tolerations(entries: &[Toleration]) -> String {
    entries.iter().map(Toleration::to_string).collect::<Vec<_>>().join(", ")
}

/// Describes an entry of [`TargetEdit::overridden`], with the step that makes it effective.
pub fn describe_overridden_entry(entry: &Toleration) -> String {
    format!(
        "an earlier entry with tolerationSeconds takes precedence over {entry}; remove tolerationSeconds from the \
         earlier entry"
    )
}

impl TargetEdit {
    fn record_precedence(&mut self, reordered: &[Toleration], list: &[Toleration], request: &TolerationRequest) {
        append_difference(&mut self.reordered, reordered, &[]);
        let mut overridden = request.requested.clone();
        overridden.retain(|entry| entry.can_prevent_eviction() && !entry.is_effective_in(list));
        append_difference(&mut self.overridden, &overridden, &[]);
    }

    /// Whether the edit adds or reorders an entry, which the owner may revert.
    pub fn applies_entries(&self) -> bool {
        !self.added.is_empty() || !self.reordered.is_empty()
    }

    /// A one-line summary. `None` if no entry was added, reordered, removed or untracked.
    pub fn format_summary(&self) -> Option<String> {
        let mut parts = Vec::new();
        for (verb, entries) in [
            ("added", &self.added),
            ("reordered", &self.reordered),
            ("removed", &self.removed),
            ("forgot", &self.untracked),
        ] {
            if !entries.is_empty() {
                parts.push(format!("{verb} {}", format_tolerations(entries)));
            }
        }
        if parts.is_empty() { None } else { Some(parts.join("; ")) }
    }

    /// The edit as a patch for `kubectl patch` or kustomize. `None` if policies make every change.
    pub fn to_patch(&self, before: &Value) -> Option<Value> {
        let after = self.updated_object.as_ref().filter(|after| *after != before)?;
        let mut patch =
            json!({"apiVersion": after["apiVersion"], "kind": after["kind"], "metadata": {"name": after.get_name()}});
        if let Some(namespace) = after.get_namespace() {
            patch.set_path(&["metadata", "namespace"], namespace);
        }
        let annotations =
            [before, after].into_iter().flat_map(|object| object.get_metadata("annotations").iter_fields());
        for (key, _) in annotations.filter(|(key, _)| before.get_annotation(key) != after.get_annotation(key)) {
            patch.set_path(&["metadata", "annotations", key], after.get_annotation(key));
        }
        for (list, _) in &self.changed_lists {
            list.copy_into_patch(&mut patch, after);
        }
        Some(patch)
    }
}
