//! The labels that make OLM v0 delete the bundle's empty ClusterRole, and thus its dependents, together with a CSV.
//!
//! OLM also deletes the previous CSV during an upgrade, and a second installation shares the ClusterRole. The labels
//! are therefore set only while exactly one CSV uses the ClusterRole. Whenever OLM installs a CSV, it resets the labels
//! to `olm.owner` alone.

use serde_json::{Value, json};

use crate::object::{Json, keys};

pub const CSV_KIND: &str = "ClusterServiceVersion";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CsvRef<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
}

impl<'a> CsvRef<'a> {
    /// Returns the CSV whose deletion makes OLM delete `object`.
    pub fn from_owner_labels(object: &'a Value) -> Option<Self> {
        if object.get_label(keys::OLM_OWNER_KIND_LABEL) != Some(CSV_KIND) {
            return None;
        }
        Some(Self {
            namespace: object.get_label(keys::OLM_OWNER_NAMESPACE_LABEL)?,
            name: object.get_label(keys::OLM_OWNER_LABEL)?,
        })
    }

    /// Returns the CSV for which OLM generated `role`, if `role` grants permissions on the ClusterRole `owner_name`.
    pub fn from_granting_role(role: &'a Value, owner_name: &str) -> Option<Self> {
        let references_owner = |rule: &Value| rule["resourceNames"].as_items().iter().any(|name| name == owner_name);
        if role["rules"].as_items().iter().any(references_owner) { Self::from_owner_labels(role) } else { None }
    }
}

/// Returns the CSVs whose objects the ClusterRole `owner_name` may own. `roles` are the ClusterRoles that belong to
/// CSVs.
pub fn find_dependent_csvs<'a>(roles: &'a [Value], owner_name: &str) -> Vec<CsvRef<'a>> {
    let previous_users = find_csvs_with_replaced_owner(roles, owner_name);
    roles
        .iter()
        .filter_map(|role| CsvRef::from_granting_role(role, owner_name))
        .filter(|csv| !previous_users.contains(csv))
        .collect()
}

/// Returns the CSVs that have permissions on `owner_name`, but use their bundle's other cluster owner.
pub fn find_csvs_with_replaced_owner<'a>(roles: &'a [Value], owner_name: &str) -> Vec<CsvRef<'a>> {
    roles
        .iter()
        .filter(|role| role.get_annotation(keys::REPLACES_ANNOTATION) == Some(owner_name))
        .filter_map(CsvRef::from_owner_labels)
        .collect()
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LabelAction {
    /// The cluster owner is already labelled for deletion with this sidecar's CSV.
    Done,
    /// The cluster owner must not be labelled for any CSV yet, or another sidecar is responsible for its labels.
    Wait,
    /// Merge the given labels into the cluster owner.
    MergeLabels(Value),
}

/// `users` are the CSVs with permissions on `owner`. `is_named_csv_gone` is true if the `olm.owner` label of `owner`
/// names a CSV other than `own_csv` that no longer exists or no longer uses `owner`.
pub fn select_label_action(
    owner: &Value,
    own_csv: CsvRef<'_>,
    users: &[CsvRef<'_>],
    is_named_csv_gone: bool,
) -> LabelAction {
    let labelled_csv = CsvRef::from_owner_labels(owner);
    if users.iter().any(|user| *user != own_csv) {
        let is_labelled_for_only_user = users.iter().all(|user| Some(*user) == labelled_csv);
        return match labelled_csv {
            Some(_) if !is_labelled_for_only_user => LabelAction::MergeLabels(
                json!({keys::OLM_OWNER_KIND_LABEL: null, keys::OLM_OWNER_NAMESPACE_LABEL: null}),
            ),
            _ => LabelAction::Wait,
        };
    }
    // During an upgrade, OLM resets the labels shortly before it generates the roles of the new CSV.
    let names_other_csv = owner.get_label(keys::OLM_OWNER_LABEL).is_some_and(|name| name != own_csv.name);
    if labelled_csv == Some(own_csv) {
        LabelAction::Done
    } else if names_other_csv && !(is_named_csv_gone && users.contains(&own_csv)) {
        LabelAction::Wait
    } else {
        LabelAction::MergeLabels(
            json!({keys::OLM_OWNER_LABEL: own_csv.name, keys::OLM_OWNER_KIND_LABEL: CSV_KIND, keys::OLM_OWNER_NAMESPACE_LABEL: own_csv.namespace}),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cluster_owner_is_labelled_only_while_one_csv_uses_the_role() {
        let [own_csv, next_csv, second_csv] =
            [("a", "v1"), ("a", "v2"), ("b", "v1")].map(|(namespace, name)| CsvRef { namespace, name });
        let build_full_labels = |csv: CsvRef<'_>| json!({keys::OLM_OWNER_LABEL: csv.name, keys::OLM_OWNER_KIND_LABEL: CSV_KIND, keys::OLM_OWNER_NAMESPACE_LABEL: csv.namespace});
        let build_reset_labels = |csv: CsvRef<'_>| json!({keys::OLM_OWNER_LABEL: csv.name});
        let add_labels = LabelAction::MergeLabels(build_full_labels(own_csv));
        let remove_labels =
            LabelAction::MergeLabels(json!({keys::OLM_OWNER_KIND_LABEL: null, keys::OLM_OWNER_NAMESPACE_LABEL: null}));
        for (case, labels, users, is_named_csv_gone, expected) in [
            ("first install", json!({}), vec![own_csv], false, &add_labels),
            ("already labelled", build_full_labels(own_csv), vec![own_csv], false, &LabelAction::Done),
            ("upgrade to own CSV completed", build_reset_labels(own_csv), vec![own_csv], false, &add_labels),
            ("upgrade started", build_reset_labels(next_csv), vec![own_csv], false, &LabelAction::Wait),
            ("upgrade in progress", build_reset_labels(next_csv), vec![own_csv, next_csv], false, &LabelAction::Wait),
            (
                "upgrade did not reset the labels",
                build_full_labels(own_csv),
                vec![own_csv, next_csv],
                false,
                &remove_labels,
            ),
            ("own CSV is superseded", build_full_labels(next_csv), vec![next_csv], false, &LabelAction::Wait),
            ("own roles are deleted", build_reset_labels(next_csv), vec![], true, &LabelAction::Wait),
            ("upgrade aborted", build_reset_labels(next_csv), vec![own_csv], true, &add_labels),
            ("second installation", build_reset_labels(own_csv), vec![own_csv, second_csv], false, &LabelAction::Wait),
            (
                "labelled by second installation",
                build_full_labels(second_csv),
                vec![own_csv, second_csv],
                false,
                &remove_labels,
            ),
        ] {
            let owner = json!({"metadata": {"labels": labels}});
            assert_eq!(select_label_action(&owner, own_csv, &users, is_named_csv_gone), *expected, "{case}");
        }
    }
}
