//! The files of a must-gather, indexed by the resource and namespace that each path identifies.
//!
//! A must-gather consists mostly of logs and irrelevant objects, so a file is read only when its resource is requested.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use crate::object::kinds::Resource;

#[derive(Debug)]
pub struct MustGatherFile {
    pub path: PathBuf,
    /// The object's name, or `None` if the file contains a list.
    pub name: Option<String>,
}

/// The key of a cluster-scoped resource's files is the empty string.
pub type FilesByNamespace = BTreeMap<String, Vec<MustGatherFile>>;

#[derive(Debug, Default)]
pub struct MustGatherIndex {
    /// Keyed by API group and plural.
    files: BTreeMap<(String, String), FilesByNamespace>,
    /// For each gathered namespace, why its DaemonSets are unknown unless a file has them.
    gap_messages: BTreeMap<String, String>,
}

/// What a path in a must-gather identifies.
struct PathParts<'a> {
    namespace: &'a str,
    group: &'a str,
    plural: &'a str,
    name: Option<&'a str>,
}

impl<'a> PathParts<'a> {
    fn from_stem(stem: &'a Path) -> Option<Self> {
        let components: Vec<&str> = stem.iter().filter_map(|component| component.to_str()).collect();
        let parse_suffix = |start_index: usize| match components[start_index..] {
            ["namespaces", namespace, name] if name == namespace => Some(("", "core", "namespaces", Some(name))),
            ["namespaces", namespace, "pods", _, name] => Some((namespace, "core", "pods", Some(name))),
            ["namespaces", namespace, group, plural] => Some((namespace, group, plural, None)),
            ["namespaces", namespace, group, plural, name] => Some((namespace, group, plural, Some(name))),
            ["cluster-scoped-resources", group, plural] => Some(("", group, plural, None)),
            ["cluster-scoped-resources", group, plural, name] => Some(("", group, plural, Some(name))),
            _ => None,
        };
        let (namespace, group, plural, name) = (0..components.len()).find_map(parse_suffix)?;
        Some(Self { namespace, group: if group == "core" { "" } else { group }, plural, name })
    }
}

impl MustGatherIndex {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// `relative_path` is the suffix of `path` that starts at the directory passed to `-f`. Returns false if the path is
    /// not that of a must-gather's object file.
    pub fn add_file(&mut self, path: &Path, relative_path: &Path) -> bool {
        let stem = relative_path.with_extension("");
        let Some(PathParts { namespace, group, plural, name }) = PathParts::from_stem(&stem) else { return false };
        // For each namespace that it gathers, `oc adm inspect` writes `NAME/NAME.yaml` and a list of DaemonSets.
        if let Some(name) = name
            && plural == "namespaces"
            && stem.ends_with(Path::new("namespaces").join(name).join(name))
        {
            let list_path = path.with_file_name("apps/daemonsets.yaml");
            self.gap_messages.entry(name.to_owned()).or_insert(format!("{} does not exist", list_path.display()));
        }
        let file = MustGatherFile { path: path.to_owned(), name: name.map(str::to_owned) };
        let files = self.files.entry((group.to_owned(), plural.to_owned())).or_default();
        files.entry(namespace.to_owned()).or_default().push(file);
        true
    }

    /// Like [`Self::add_file`], for a file such as `daemonsets.yaml.gz`.
    pub fn add_compressed_file(&mut self, path: &Path, relative_path: &Path) -> bool {
        let stem = relative_path.with_extension("").with_extension("");
        let Some(parts) = PathParts::from_stem(&stem) else { return false };
        if (parts.group, parts.plural) == ("apps", "daemonsets") {
            let message = format!("{} is compressed; extract it first", path.display());
            self.gap_messages.insert(parts.namespace.to_owned(), message);
        }
        true
    }

    pub fn get_files(&self, resource: &Resource) -> Option<&FilesByNamespace> {
        self.files.get(&(resource.get_group().to_owned(), resource.plural.clone()))
    }

    /// Iterates over the gathered namespaces, each with the message to report if no file has its DaemonSets.
    pub fn iter_gap_messages(&self) -> impl Iterator<Item = (&String, &String)> {
        self.gap_messages.iter()
    }
}
