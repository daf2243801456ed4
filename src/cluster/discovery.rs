//! API discovery. Only the groups in use are queried, so an unavailable unrelated API causes no failure.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{api::Api, error::ApiError, run_requests_concurrently};
use crate::{
    error::{InputError, reject},
    object::{
        Json,
        kinds::{Resource, is_builtin_group, matches_group, split_kind},
        parse_api_group,
    },
};

/// Returns the resources of `api_version`, or an empty list if the cluster does not serve `api_version`.
pub async fn list_resources(api: &Api, api_version: &str) -> Result<Vec<Resource>, ApiError> {
    Ok(fetch_resource_entries(api, api_version).await?.iter().map(|entry| parse_resource(api_version, entry)).collect())
}

pub async fn resolve_resource(api: &Api, api_version: &str, kind: &str) -> Result<Option<Resource>, ApiError> {
    match Resource::find_builtin(api_version, kind) {
        None => Ok(list_resources(api, api_version).await?.into_iter().find(|resource| resource.kind == kind)),
        builtin => Ok(builtin),
    }
}

/// Returns the API version of MutatingAdmissionPolicy, or `None` if the cluster does not serve that kind.
pub async fn find_policy_version(api: &Api) -> Result<Option<&'static str>, ApiError> {
    for version in ["admissionregistration.k8s.io/v1", "admissionregistration.k8s.io/v1beta1"] {
        if list_resources(api, version).await?.iter().any(|resource| resource.kind == "MutatingAdmissionPolicy") {
            return Ok(Some(version));
        }
    }
    Ok(None)
}

/// Like [`find_kinds`], but fails if `kind_name` matches in more than one API group.
pub async fn find_kind(api: &Api, kind_name: &str) -> Result<Option<Resource>, ApiError> {
    require_unique_kind(kind_name, find_kinds(api, kind_name).await?)
        .map_err(|error| ApiError::from_rejection(&error.0))
}

pub fn require_unique_kind(kind_name: &str, mut resources: Vec<Resource>) -> Result<Option<Resource>, InputError> {
    if resources.len() > 1 {
        let names: Vec<String> = resources.iter().map(|kind| format!("{}.{}", kind.plural, kind.get_group())).collect();
        reject!("{kind_name} is ambiguous; specify one of {}", names.join(", "));
    }
    Ok(resources.pop())
}

/// Resolves `kind_name` as kubectl does: a kind, plural or short name, optionally followed by `.GROUP`, a prefix of the
/// group, or `.VERSION.GROUP`. Returns one resource for each matching API group.
pub async fn find_kinds(api: &Api, kind_name: &str) -> Result<Vec<Resource>, ApiError> {
    if let Some(builtin) = Resource::find_builtin_by_name(kind_name) {
        return Ok(vec![builtin]);
    }
    let (name, group) = split_kind(kind_name);
    let mut versions = list_group_versions(api).await?;
    versions.retain(|version| {
        group.is_none_or(|group| matches_group(group, version) || parse_api_group(version).starts_with(group))
    });
    let responses =
        run_requests_concurrently(versions.iter().map(|version| fetch_resource_entries(api, version))).await;
    let matches_name = |entry: &&Value| {
        let names = [&entry["kind"], &entry["name"], &entry["singularName"]];
        names
            .into_iter()
            .chain(entry["shortNames"].as_items())
            .any(|candidate| candidate.as_text().eq_ignore_ascii_case(name))
    };
    let mut resources = Vec::new();
    let mut last_error = None;
    for (version, response) in versions.iter().zip(responses) {
        match response {
            Ok(entries) => {
                if let Some(entry) = entries.iter().find(matches_name) {
                    resources.push(parse_resource(version, entry));
                }
            }
            Err(error) if group.is_some() => last_error = Some(error),
            Err(_) => {}
        }
    }
    resources.dedup_by(|current, previous| current.get_group() == previous.get_group());
    let is_exact_group_match = |kind: &Resource| group.is_some_and(|group| matches_group(group, &kind.api_version));
    if resources.iter().any(is_exact_group_match) {
        resources.retain(is_exact_group_match);
    }
    match last_error {
        Some(error) if resources.is_empty() => Err(error),
        _ => Ok(resources),
    }
}

/// Lists one version of each resource outside Kubernetes' own API groups that can be listed and patched. An API version
/// that cannot be read is returned as an error, with its name.
pub async fn list_custom_resources(api: &Api) -> Result<Vec<Result<Resource, (String, ApiError)>>, ApiError> {
    let mut versions = list_group_versions(api).await?;
    versions.retain(|version| !is_builtin_group(parse_api_group(version)));
    let responses =
        run_requests_concurrently(versions.iter().map(|version| fetch_resource_entries(api, version))).await;
    let mut names = BTreeSet::new();
    let mut resources = Vec::new();
    for (version, response) in versions.iter().zip(responses) {
        match response {
            Err(error) => resources.push(Err((version.clone(), error))),
            Ok(entries) => {
                for entry in entries {
                    let resource = parse_resource(version, &entry);
                    let has_verbs = ["list", "patch"]
                        .iter()
                        .all(|verb| entry["verbs"].as_items().iter().any(|served| served == verb));
                    if has_verbs && names.insert((parse_api_group(version), resource.plural.clone())) {
                        resources.push(Ok(resource));
                    }
                }
            }
        }
    }
    Ok(resources)
}

/// A group lists its preferred version first, but a kind may exist only in another version.
async fn list_group_versions(api: &Api) -> Result<Vec<String>, ApiError> {
    let groups = api.get_path("/apis").await?.unwrap_or_default();
    let versions = groups["groups"].as_items().iter().flat_map(|group| group["versions"].as_items());
    Ok(versions.map(|version| version["groupVersion"].as_text().to_owned()).collect())
}

async fn fetch_resource_entries(api: &Api, api_version: &str) -> Result<Vec<Value>, ApiError> {
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let list = api.get_path(&format!("/{root}/{api_version}")).await?.unwrap_or_default();
    Ok(list["resources"].as_items().iter().filter(|entry| !entry["name"].as_text().contains('/')).cloned().collect())
}

fn parse_resource(api_version: &str, entry: &Value) -> Resource {
    Resource {
        api_version: api_version.to_owned(),
        kind: entry.get_kind().to_owned(),
        plural: entry["name"].as_text().to_owned(),
        is_namespaced: entry["namespaced"] == true,
    }
}
