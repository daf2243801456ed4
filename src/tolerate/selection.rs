//! The targets of a run: parsed from the arguments and the targets file, then resolved by discovery.

use std::path::PathBuf;

use super::TolerateError;
use crate::{
    cluster::{api::Api, discovery},
    error::{ErrorLocation, InputError, reject},
    manifest::files,
    object::kinds::Resource,
    reconcile::targets::find::{MatchedObject, MatchedObjects},
    targets::{ObjectSelection, Target, WILDCARD, added::AddedTolerations, load_targets, location::ListSelector},
    toleration::Toleration,
};

/// The arguments that select objects and lists. Each field is the flag of the same name.
pub struct SelectionArguments {
    /// The positional arguments: `KIND/NAME…`, `KIND NAME…` or `KIND`.
    pub objects: Vec<String>,
    pub selector: Option<String>,
    pub all: bool,
    pub all_namespaces: bool,
    pub field: Option<String>,
    pub env: Option<String>,
    pub container: Option<String>,
    pub key: Option<String>,
    /// Empty with `--start-empty`.
    pub start_with: Option<Vec<Toleration>>,
    pub targets: Option<PathBuf>,
}

/// [`SelectionArguments`] that have passed offline validation.
pub struct TargetSelection {
    arguments: SelectionArguments,
    /// Each kind argument, before discovery, with the objects to select.
    selections: Vec<(String, ObjectSelection)>,
    location: ListSelector,
    file_targets: Vec<Target>,
}

pub struct ResolvedTarget {
    pub target: Target,
    /// `None` if the cluster does not serve the kind.
    pub resource: Option<Resource>,
    /// True for a target from the command line. A target from a file may match nothing.
    pub requires_match: bool,
}

impl TargetSelection {
    pub fn from_arguments(arguments: SelectionArguments) -> Result<Self, InputError> {
        let SelectionArguments { field, env, container, key, .. } = &arguments;
        let location = ListSelector::new(field.clone(), env.clone(), container.clone(), key.clone())?;
        let selections = parse_selections(&arguments)?;
        let file_targets = match &arguments.targets {
            Some(path) => load_targets(&files::read_file(path)?)?,
            None => Vec::new(),
        };
        if selections.is_empty() && file_targets.is_empty() {
            reject!("the targets file lists no targets");
        }
        Ok(Self { arguments, selections, location, file_targets })
    }

    pub(super) async fn resolve_targets(
        &self,
        api: &Api,
        is_removal_only: bool,
    ) -> Result<Vec<ResolvedTarget>, TolerateError> {
        let mut resolved = Vec::new();
        for (kind, selection) in &self.selections {
            let resource = discovery::require_unique_kind(kind, discovery::find_kinds(api, kind).await?)?
                .ok_or_else(|| TolerateError::UnknownKind(kind.clone()))?;
            let target = Target {
                api_version: resource.api_version.clone(),
                kind: resource.kind.clone(),
                namespace: self.arguments.all_namespaces.then(|| WILDCARD.to_owned()),
                selection: selection.clone(),
                location: self.location.clone(),
                start_with: self.arguments.start_with.clone(),
            };
            // A removal finds its lists in the object's annotation, so any kind that can have one is valid.
            let is_secret = resource.build_id("", "").is_secret();
            if !is_removal_only || self.location != ListSelector::PodSpec || is_secret {
                target.validate_location().with_location(kind)?;
            }
            resolved.push(ResolvedTarget { target, resource: Some(resource), requires_match: true });
        }
        for target in &self.file_targets {
            let resource = discovery::resolve_resource(api, &target.api_version, &target.kind).await?;
            resolved.push(ResolvedTarget { target: target.clone(), resource, requires_match: false });
        }
        Ok(resolved)
    }

    /// Unless a flag selects a list, extends each of `matches` to the lists that its annotation records.
    pub(super) fn add_recorded_lists(&self, matches: &mut MatchedObjects) {
        if self.location != ListSelector::PodSpec {
            return;
        }
        for MatchedObject { object, targets, .. } in matches.values_mut() {
            let Some(target) = targets.iter().find(|target| !self.file_targets.contains(target)).cloned() else {
                continue;
            };
            for entry in AddedTolerations::from_object(object).entries {
                if let Some(location) = ListSelector::from_list_name(object, &entry.list_name)
                    && targets.iter().all(|existing| existing.location != location)
                {
                    targets.push(Target { location, ..target.clone() });
                }
            }
        }
    }

    /// `arguments` are `KIND/NAME` and the namespace flag. Adds the flags that select the same lists in that object. If all
    /// targets come from a file, replaces `KIND/NAME` with `--targets`.
    pub(super) fn add_location_arguments(&self, mut arguments: Vec<String>) -> Vec<String> {
        let SelectionArguments { objects, field, env, container, key, targets, .. } = &self.arguments;
        if objects.is_empty()
            && let (Some(path), Some(object)) = (targets, arguments.first_mut())
        {
            *object = format!("--targets={}", path.display());
        }
        for (flag, value) in [("field", field), ("env", env), ("container", container), ("key", key)] {
            if let Some(value) = value {
                arguments.push(format!("--{flag}={value}"));
            }
        }
        arguments
    }
}

fn parse_selections(arguments: &SelectionArguments) -> Result<Vec<(String, ObjectSelection)>, InputError> {
    let bulk_selection = match &arguments.selector {
        Some(selector) => Some(ObjectSelection::Labels(selector.clone())),
        None => arguments.all.then_some(ObjectSelection::All),
    };
    match (arguments.objects.as_slice(), bulk_selection) {
        ([kinds], Some(selection)) if !kinds.contains('/') => {
            Ok(kinds.split(',').map(|kind| (kind.to_owned(), selection.clone())).collect())
        }
        (_, Some(_)) => reject!("-l and --all require a KIND without object names"),
        ([kind, names @ ..], None) if !kind.contains('/') && !names.is_empty() => {
            names.iter().map(|name| select_by_name(kind, name)).collect()
        }
        (objects, None) => objects.iter().map(|object| parse_kind_and_name(object)).collect(),
    }
}

fn parse_kind_and_name(argument: &str) -> Result<(String, ObjectSelection), InputError> {
    match argument.split_once('/') {
        Some((kind, name)) => select_by_name(kind, name),
        None => reject!("{argument}: expected KIND/NAME, KIND NAME, KIND -l SELECTOR, or KIND --all"),
    }
}

fn select_by_name(kind: &str, name: &str) -> Result<(String, ObjectSelection), InputError> {
    if name.contains(WILDCARD) {
        reject!("the name {name} cannot contain *; to select every object, use {kind} --all");
    }
    Ok((kind.to_owned(), ObjectSelection::from_name(name)?))
}
