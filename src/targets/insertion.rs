//! Decides whether a list needs an entry, and at which index. [`super::policy_spec`] implements the same rules in CEL.

use super::edit::contains_ignoring_seconds;
use crate::toleration::Toleration;

/// Whether `entry` is not added to `list`, because `list` has that entry or already tolerates all of its taints.
pub fn is_entry_redundant(list: &[Toleration], entry: &Toleration) -> bool {
    contains_ignoring_seconds(list, entry) || entry.is_effective_in(list)
}

/// Returns the index of the first entry that would shorten `entry`, or else the length of `list`. An `entry` that would
/// itself shorten another entry is always appended.
pub fn find_insertion_index(list: &[Toleration], entry: &Toleration) -> usize {
    if list.iter().any(|present| entry.shortens_toleration(present)) {
        return list.len();
    }
    list.iter().position(|present| present.shortens_toleration(entry)).unwrap_or(list.len())
}

/// Adds `entry` to `list` as a policy does, and returns whether `list` changed. `previous` is the stored list.
///
/// An entry of `previous` is restored before its first successor even if it is redundant, because a changed list would
/// restart the pods.
pub fn admit_entry(list: &mut Vec<Toleration>, entry: &Toleration, previous: &[Toleration]) -> bool {
    let find_previous_index =
        |entry: &Toleration| previous.iter().position(|other| other.matches_ignoring_seconds(entry));
    let index = match find_previous_index(entry) {
        _ if contains_ignoring_seconds(list, entry) => return false,
        None if entry.is_effective_in(list) => return false,
        None => find_insertion_index(list, entry),
        index => list.iter().position(|other| find_previous_index(other) > index).unwrap_or(list.len()),
    };
    list.insert(index, entry.clone());
    true
}
