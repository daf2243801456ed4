//! The input of `-f`: saved kubectl output and must-gather directories.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    rc::Rc,
};

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Event, Node},
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use walkdir::WalkDir;

use super::{
    SourceError,
    capture::Capture,
    documents::{DumpContents, DumpObject, redact_parse_error},
    must_gather::MustGatherIndex,
    scopes,
};
use crate::{
    cluster::watch::ListScope,
    error::{ErrorLocation, InputError, reject},
    manifest::{SourceFile, has_manifest_extension},
    object::{kinds::Resource, parse_timestamp},
    scheduling::Interner,
    status::model::ListItem,
};

/// Large enough for `kubectl get -o json` of 150,000 pods, the maximum that Kubernetes supports in a cluster.
const MAX_FILE_BYTES: u64 = 4 << 30;

/// Each object with the name of its file, keyed by the object's name. The last copy of a duplicated object is retained.
type ObjectsByName = BTreeMap<String, (Rc<str>, DumpObject)>;

#[derive(Default)]
pub struct Dump {
    /// The objects of the files that are not part of a must-gather, keyed by API group and kind, and then by namespace.
    objects: BTreeMap<(String, String), BTreeMap<String, ObjectsByName>>,
    /// The item kind of each list in those files.
    listed_kinds: BTreeSet<String>,
    must_gather: MustGatherIndex,
    /// Set if a file is from `status --save`.
    pub capture: Option<Capture>,
}

impl Dump {
    pub fn from_paths(paths: &[PathBuf]) -> Result<Self, InputError> {
        let mut dump = Self::default();
        for path in paths {
            if path.is_dir() {
                dump.add_directory(path)?;
            } else {
                dump.add_contents(read_object_file(path)?);
            }
        }
        let mut capture = None;
        dump.visit_objects(&ListScope::new(Capture::get_resource(), None), &|_| true, &mut |object| {
            capture = Some(serde_json::from_str(object.as_json())?);
            Ok(())
        })?;
        Ok(Self { capture, ..dump })
    }

    fn add_contents(&mut self, (file_name, contents): (Rc<str>, DumpContents)) {
        self.listed_kinds.extend(contents.listed_kinds);
        for object in contents.objects {
            let namespaces = self.objects.entry((object.group.clone(), object.kind.clone())).or_default();
            let objects = namespaces.entry(object.namespace.clone()).or_default();
            objects.insert(object.name.clone(), (file_name.clone(), object));
        }
    }

    fn add_directory(&mut self, directory: &Path) -> Result<(), InputError> {
        let is_visible = |entry: &walkdir::DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
        let mut is_must_gather = false;
        let mut other_paths = Vec::new();
        for entry in WalkDir::new(directory).sort_by_file_name().min_depth(1).into_iter().filter_entry(is_visible) {
            let path = entry.map_err(InputError::new)?.into_path();
            let relative_path = path.strip_prefix(directory.parent().unwrap_or(directory)).unwrap_or(&path);
            let is_indexed = if has_manifest_extension(&path) && path.is_file() {
                self.must_gather.add_file(&path, relative_path)
            } else if path.extension().is_some_and(|extension| extension == "gz")
                && has_manifest_extension(&path.with_extension(""))
            {
                self.must_gather.add_compressed_file(&path, relative_path)
            } else {
                continue;
            };
            is_must_gather |= is_indexed;
            if !is_indexed {
                other_paths.push(path);
            }
        }
        for path in other_paths {
            // The other files in the subdirectories of a must-gather contain arbitrary program output.
            if is_must_gather && path.parent() != Some(directory) && !path.ends_with("aggregated-discovery-apis.yaml") {
                continue;
            }
            let (file_name, contents) = read_dump_file(&path)?;
            // A failed `kubectl get` leaves an empty file.
            if contents.is_empty && !is_must_gather {
                reject!("{file_name}: the file is empty");
            }
            self.add_contents((file_name, contents));
        }
        Ok(())
    }

    /// Describes each gathered namespace whose DaemonSets are unknown. `namespace` is `None` for all namespaces.
    pub(super) fn describe_missing_files(&self, namespace: Option<&str>) -> Vec<String> {
        let resource = Resource::from_type::<DaemonSet>();
        let (files, objects) = (self.must_gather.get_files(&resource), self.get_objects(&resource));
        let mut messages = Vec::new();
        for (name, message) in self.must_gather.iter_gap_messages() {
            if namespace.is_none_or(|namespace| namespace == name)
                && !files.is_some_and(|files| files.contains_key(name))
                && !objects.is_some_and(|objects| objects.contains_key(name))
            {
                messages.push(format!("the DaemonSets in {name} are unknown: {message}"));
            }
        }
        if namespace.is_none()
            && let Some(Capture { namespace: Some(saved_namespace), .. }) = &self.capture
        {
            messages.push(format!(
                "the file was saved for the namespace {saved_namespace}; save it with -A for all namespaces"
            ));
        }
        messages
    }

    /// Estimates when the files were saved, in seconds since the Unix epoch, from the newest node heartbeat and the
    /// newest Event in `event_namespace`.
    pub(super) fn estimate_capture_time(&self, event_namespace: Option<&str>) -> Option<i64> {
        if let Some(capture) = &self.capture {
            return Some(capture.time);
        }
        let mut scopes = vec![(ListScope::new(Resource::from_type::<Node>(), None), "\"lastHeartbeatTime\"")];
        if event_namespace.is_some() {
            scopes.push((ListScope::new(Resource::from_type::<Event>(), event_namespace), "\"lastTimestamp\""));
        }
        let mut newest_time = None;
        for (scope, key) in scopes {
            let mut visit = |object: &DumpObject| {
                let times = iter_string_values(object.as_json(), key).filter_map(parse_timestamp);
                newest_time = newest_time.max(times.max());
                Ok(())
            };
            self.visit_objects(&scope, &|_| true, &mut visit).ok()?;
        }
        newest_time
    }

    fn get_objects(&self, resource: &Resource) -> Option<&BTreeMap<String, ObjectsByName>> {
        self.objects.get(&(resource.get_group().to_owned(), resource.kind.clone()))
    }

    /// Returns `None` if the files contain no data for the kind and namespace of `scope`. Ignores the label selector.
    pub(super) fn list_items(
        &self,
        scope: &ListScope,
        interner: &mut Interner,
    ) -> Result<Option<Vec<ListItem>>, InputError> {
        let mut items = Vec::new();
        let matches_name =
            |name: &str| scopes::get_selected_name(scope).is_none_or(|selected_name| selected_name == name);
        let has_kind = self.visit_objects(scope, &matches_name, &mut |object| {
            items.extend(ListItem::parse(&scope.resource, object.as_json(), interner)?);
            Ok(())
        })?;
        Ok(has_kind.then_some(items))
    }

    pub(super) fn list_values(
        &self,
        scope: &ListScope,
        matches_name: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<Value>, SourceError> {
        let mut values = Vec::new();
        let has_kind = self.visit_objects(scope, matches_name, &mut |object| {
            values.push(serde_json::from_str(object.as_json())?);
            Ok(())
        })?;
        if has_kind { Ok(values) } else { Err(SourceError::from_missing_scope(scope)) }
    }

    /// Calls `visit` for every pod of `scope` on `node_names`, and possibly for other pods.
    pub(super) fn visit_node_pods<T: DeserializeOwned>(
        &self,
        scope: &ListScope,
        node_names: &BTreeSet<String>,
        visit: &mut dyn FnMut(T),
    ) -> Result<(), InputError> {
        self.visit_objects(scope, &|_| true, &mut |object| {
            if iter_string_values(object.as_json(), "\"nodeName\"").any(|name| node_names.contains(name)) {
                visit(serde_json::from_str(object.as_json())?);
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Builds the error for a required `scope` that is absent from the files. The message lists every required kind,
    /// so that a single new dump is sufficient.
    pub(super) fn build_missing_kind_error(&self, scope: &ListScope) -> SourceError {
        if scope.resource == Resource::from_type::<DaemonSet>()
            && let Some(message) = self.describe_missing_files(scope.namespace.as_deref()).into_iter().next()
        {
            return InputError(message).into();
        }
        let node_scope = ListScope::new(Resource::from_type::<Node>(), None);
        let are_nodes_missing = scope.resource == Resource::from_type::<DaemonSet>()
            && matches!(self.visit_objects(&node_scope, &|_| false, &mut |_| Ok(())), Ok(false));
        let inspect_hint =
            if !self.must_gather.is_empty() && (are_nodes_missing || scope.resource == node_scope.resource) {
                "; oc adm inspect nodes --dest-dir=DIRECTORY adds the nodes to the same directory"
            } else {
                ""
            };
        SourceError::Input(InputError(format!(
            "{}{}{inspect_hint}; a full dump is kubectl get nodes,namespaces,daemonsets,pods,events -A -o json",
            SourceError::from_missing_scope(&ListScope { field_selector: None, ..scope.clone() }),
            if are_nodes_missing { " and no nodes" } else { "" }
        )))
    }

    /// Returns whether the cluster serves `kind` in `group`, or `None` if the files contain neither discovery data
    /// for `group` nor an object of `kind`.
    pub(super) fn serves_kind(&self, group: &str, kind: &str) -> Option<bool> {
        let discovery = self.objects.get(&("apidiscovery.k8s.io".to_owned(), "APIGroupDiscovery".to_owned()));
        if let Some((_, object)) = discovery.and_then(|namespaces| namespaces.get("")?.get(group)) {
            return Some(object.as_json().contains(&format!("\"{kind}\"")));
        }
        self.objects.contains_key(&(group.to_owned(), kind.to_owned())).then_some(true)
    }

    /// Calls `visit` for each object in `scope` whose name satisfies `matches_name`, using the last copy of a
    /// duplicated object. Returns whether the files contain any data for the kind and namespace of `scope`.
    fn visit_objects(
        &self,
        scope: &ListScope,
        matches_name: &dyn Fn(&str) -> bool,
        visit: &mut dyn FnMut(&DumpObject) -> serde_json::Result<()>,
    ) -> Result<bool, InputError> {
        let kind = &scope.resource.kind;
        let namespace = scope.namespace.as_deref();
        // An empty list does not record its namespace, so it counts only for a cluster-wide scope.
        let mut has_kind = (namespace.is_none() && self.listed_kinds.contains(kind))
            || self.capture.as_ref().is_some_and(|capture| capture.has_list(scope));
        let mut must_gather_contents = Vec::new();
        for files in select_namespaces(self.must_gather.get_files(&scope.resource), namespace) {
            has_kind = true;
            // A must-gather stores each pod twice, in the namespace's pod list and next to the pod's logs.
            let has_pod_list = kind == "Pod" && files.iter().any(|file| file.name.is_none());
            for file in files {
                if file.name.as_deref().is_none_or(|name| matches_name(name) && !has_pod_list) {
                    must_gather_contents.push(read_object_file(&file.path)?);
                }
            }
        }
        let mut latest_objects = BTreeMap::new();
        for (file_name, contents) in &must_gather_contents {
            for object in &contents.objects {
                if object.kind == *kind && object.group == scope.resource.get_group() && matches_name(&object.name) {
                    latest_objects.insert((&object.namespace, &object.name), (file_name, object));
                }
            }
        }
        for objects in select_namespaces(self.get_objects(&scope.resource), namespace) {
            has_kind = true;
            for (file_name, object) in objects.values().filter(|(_, object)| matches_name(&object.name)) {
                latest_objects.insert((&object.namespace, &object.name), (file_name, object));
            }
        }
        for (file_name, object) in latest_objects.into_values() {
            visit(object)
                .map_err(redact_parse_error)
                .with_location(format_args!("{file_name}: {kind} {}", object.name))?;
        }
        Ok(has_kind)
    }
}

/// Returns the values for `namespace`, or all values if it is `None`. An object without a namespace is in `default`.
fn select_namespaces<'a, T>(values: Option<&'a BTreeMap<String, T>>, namespace: Option<&str>) -> Vec<&'a T> {
    match (values, namespace) {
        (None, _) => Vec::new(),
        (Some(values), None) => values.values().collect(),
        (Some(values), Some("default")) => values.get("").into_iter().chain(values.get("default")).collect(),
        (Some(values), Some(namespace)) => Vec::from_iter(values.get(namespace)),
    }
}

/// Iterates over the string after each `quoted_key` in `json`. A text search avoids decoding every object again.
fn iter_string_values<'a>(json: &'a str, quoted_key: &'a str) -> impl Iterator<Item = &'a str> {
    json.split(quoted_key).skip(1).filter_map(|suffix| suffix.split('"').nth(1))
}

fn read_object_file(path: &Path) -> Result<(Rc<str>, DumpContents), InputError> {
    let (name, contents) = read_dump_file(path)?;
    if !contents.has_kubernetes_objects {
        reject!("{name}: the file contains no Kubernetes object");
    }
    Ok((name, contents))
}

fn read_dump_file(path: &Path) -> Result<(Rc<str>, DumpContents), InputError> {
    let (name, reader): (String, Box<dyn Read>) = if path == Path::new("-") {
        ("standard input".to_owned(), Box::new(io::stdin()))
    } else {
        (path.display().to_string(), Box::new(File::open(path).with_location(path.display())?))
    };
    let mut file = SourceFile { name, bytes: Vec::new() };
    let byte_count = reader.take(MAX_FILE_BYTES + 1).read_to_end(&mut file.bytes).with_location(&file.name)?;
    if byte_count as u64 > MAX_FILE_BYTES {
        reject!("{}: the file is larger than the limit of 4 GiB", file.name);
    }
    if file.bytes.starts_with(b"\x1f\x8b") || file.bytes.starts_with(b"PK\x03\x04") {
        reject!("{}: the file is compressed; extract it first", file.name);
    }
    // Reuse the buffer if the file is plain UTF-8, to avoid a second copy in memory.
    let text = match file.decode_text()? {
        Cow::Borrowed(text) if text.len() == file.bytes.len() => {
            String::from_utf8(file.bytes).with_location(&file.name)?
        }
        decoded => decoded.into_owned(),
    };
    let contents = DumpContents::parse(text).with_location(&file.name)?;
    Ok((file.name.into(), contents))
}
