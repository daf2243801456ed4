//! `tolerate --list`: finds every entry that `tolerate` has added, and builds the command that removes it.

use std::collections::BTreeSet;

use serde_json::Value;

use super::retention::build_object_arguments;
use crate::{
    cluster::{api::Api, discovery, error::ApiError, pages::PagedList, run_requests_concurrently, watch::ListScope},
    object::{Json, ObjectId, keys, kinds::Resource, owner::OwnerReference},
    reconcile::targets::policy::list_command_policies,
    targets::{
        added::{AddedTolerations, COMMAND_WRITER},
        admitted::AdmittedEntry,
        edit::contains_ignoring_seconds,
        location::ListSelector,
        policy::{PolicyRecord, get_pod_tolerations},
    },
    text::{CommandPrinter, ShellCommand, escape_control_characters, format_truncated_list},
    toleration::Toleration,
};

/// The built-in kinds that can have a list of tolerations.
const BUILTIN_KINDS: [&str; 7] =
    ["DaemonSet", "Deployment", "StatefulSet", "ReplicaSet", "CronJob", "Pod", "ConfigMap"];

struct ListedEntry {
    /// Where the entry is.
    location: String,
    toleration: Toleration,
    /// The arguments of `tolerate` that select the entry's objects.
    object_arguments: Vec<String>,
}

#[derive(Default)]
pub struct EntryList {
    /// The entries of policies come first, because a policy would add a removed entry again.
    entries: Vec<ListedEntry>,
    /// The name of each resource or API version that could not be read, with the error.
    failures: Vec<(String, ApiError)>,
}

impl EntryList {
    /// `namespace` is `None` for all namespaces. Cluster-scoped objects are always included.
    pub async fn read_entries(api: &Api, namespace: Option<&str>) -> Result<Self, ApiError> {
        let mut list = Self::default();
        let mut policy_names = BTreeSet::new();
        if let Some(api_version) = discovery::find_policy_version(api).await? {
            match list_command_policies(api, api_version).await {
                Ok(policies) => {
                    for policy in policies {
                        list.add_policy(&policy, namespace);
                        policy_names.insert(policy.get_name().to_owned());
                    }
                }
                Err(error) => list.failures.push(("mutatingadmissionpolicies".to_owned(), error)),
            }
        }
        let mut resources: Vec<Resource> =
            BUILTIN_KINDS.into_iter().filter_map(Resource::find_builtin_by_name).collect();
        for result in discovery::list_custom_resources(api).await? {
            match result {
                Ok(resource) => resources.push(resource),
                Err(failure) => list.failures.push(failure),
            }
        }
        let results = run_requests_concurrently(
            resources.iter().map(|resource| find_annotated_objects(api, resource, namespace)),
        )
        .await;
        for (resource, result) in resources.iter().zip(results) {
            match result {
                Ok(objects) => {
                    for object in objects {
                        list.add_object(resource, &object, &policy_names);
                    }
                }
                Err(error) => list.failures.push((resource.plural.clone(), error)),
            }
        }
        Ok(list)
    }

    fn add_policy(&mut self, policy: &Value, namespace: Option<&str>) {
        let Some(PolicyRecord { object_arguments, tolerations, .. }) = PolicyRecord::from_policy(policy) else {
            return;
        };
        let target = PolicyRecord::parse_target(&object_arguments);
        let policy_namespace = target.as_ref().and_then(|target| target.resolve_namespace(""));
        if namespace.is_none() || policy_namespace.is_none() || namespace == policy_namespace {
            for toleration in tolerations {
                let location = format!("the policy {}", policy.get_name());
                self.entries.push(ListedEntry { location, toleration, object_arguments: object_arguments.clone() });
            }
        }
    }

    /// Omits the entries of the policies `policy_names`, and recorded entries that the list no longer has.
    fn add_object(&mut self, resource: &Resource, object: &Value, policy_names: &BTreeSet<String>) {
        let id = ObjectId::from_object(object);
        // A Deployment copies its annotations to its ReplicaSets.
        if OwnerReference::find_controller(object)
            .is_some_and(|owner| owner.kind == "Deployment" && id.kind == "ReplicaSet")
        {
            return;
        }
        let pod_tolerations = get_pod_tolerations(object);
        let mut entries = Vec::new();
        let mut handled = Vec::new();
        for (_, admitted) in AdmittedEntry::list_from_object(object) {
            if admitted.deployer.is_none() && pod_tolerations.contains(&admitted.toleration) {
                if !policy_names.contains(&admitted.policy) {
                    entries.push((id.to_string(), admitted.toleration.clone()));
                }
                handled.push(admitted.toleration);
            }
        }
        for entry in AddedTolerations::from_object(object).entries {
            let Some(selector) = ListSelector::from_list_name(object, &entry.list_name) else {
                if entry.writers.contains(COMMAND_WRITER) {
                    tracing::warn!(
                        "{id} records {} in {}, which needs --field to remove",
                        entry.toleration,
                        entry.list_name
                    );
                }
                continue;
            };
            let current =
                selector.find_list(object, &entry.list_name).and_then(|list| list.read_tolerations(object).ok());
            if !entry.writers.contains(COMMAND_WRITER)
                || !contains_ignoring_seconds(&current.unwrap_or_default(), &entry.toleration)
            {
                continue;
            }
            if selector != ListSelector::PodSpec {
                entries.push((format!("{} of {id}", entry.list_name), entry.toleration));
            } else if !handled.contains(&entry.toleration) {
                entries.push((id.to_string(), entry.toleration));
            }
        }
        for (location, toleration) in entries {
            self.entries.push(ListedEntry {
                location,
                toleration,
                object_arguments: build_object_arguments(resource, object),
            });
        }
    }

    /// Returns the message for the resources that could not be read, if there are any.
    pub fn describe_failures(&self) -> Option<String> {
        let (_, first_error) = self.failures.first()?;
        let names: Vec<&str> = self.failures.iter().map(|(name, _)| name.as_str()).collect();
        Some(format!(
            "the list may be incomplete, because {} cannot be read: {first_error}",
            format_truncated_list(&names, 200)
        ))
    }

    /// Formats a shell script that removes every entry. With `is_forced`, the commands have `--force`.
    pub fn format_script(&self, printer: &CommandPrinter, is_forced: bool) -> String {
        let mut text = match (self.entries.is_empty(), is_forced) {
            (true, _) => "# No toleration that tolerate has added was found.\n",
            (false, true) => "# Each command proceeds even if a node loses its pod.\n",
            (false, false) => "# A command is refused if a node would lose its pod. For commands that proceed, add --force to --list.\n",
        }
        .to_owned();
        for ListedEntry { location, toleration, object_arguments } in &self.entries {
            let mut flags =
                vec![format!("--toleration={}-", toleration.to_argument().unwrap_or_else(|| toleration.to_string()))];
            if is_forced {
                flags.push("--force".to_owned());
            }
            let command = ShellCommand::Tolerate { namespace: None, objects: object_arguments.clone(), flags };
            let comment = format!("# {toleration} in {location}").replace('\n', " ");
            text += &format!("{comment}\n{}\n", printer.format_single_line(&command));
        }
        escape_control_characters(text)
    }
}

/// Lists only metadata, and then reads each object that has a tracking annotation.
async fn find_annotated_objects(
    api: &Api,
    resource: &Resource,
    namespace: Option<&str>,
) -> Result<Vec<Value>, ApiError> {
    let scope = ListScope::new(resource.clone(), namespace);
    let mut ids = Vec::new();
    let add_item = |json: &str| {
        if json.contains(keys::ADDED_ANNOTATION) || json.contains(keys::ADMITTED_ANNOTATION_PREFIX) {
            let object: Value = serde_json::from_str(json)?;
            ids.push(resource.build_id(object.get_namespace().unwrap_or_default(), object.get_name()));
        }
        Ok(())
    };
    PagedList { is_metadata_only: true, ..PagedList::new(api, &scope) }.visit_json_items(add_item).await?;
    let mut objects = Vec::new();
    for id in ids {
        objects.extend(api.to_object_api(resource, &id).get_object().await?);
    }
    Ok(objects)
}
