//! Reads a chart's own files: its templates, its schema, the comments in `values.yaml`, and its effective values.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Component, Path, PathBuf},
};

use flate2::read::GzDecoder;
use serde_json::Value;

use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest::{SourceFile, files},
    object::Json,
    package::input::chart::{self, Chart, Release, TIME_ZONES},
    values::definition::ValuePath,
};

/// The files that determine a chart's values.
const VALUE_FILE_NAMES: [&str; 3] = ["Chart.yaml", "values.yaml", "requirements.yaml"];

/// The files of a chart and of its dependencies, by relative path. Archives are unpacked.
pub struct ChartSource {
    files: BTreeMap<PathBuf, Vec<u8>>,
    remaining_bytes: u64,
}

impl ChartSource {
    pub fn read(chart: &Chart) -> Result<Self, InputError> {
        let mut source = Self { files: BTreeMap::new(), remaining_bytes: files::MAX_INPUT_BYTES };
        let root = chart.path();
        if !root.is_dir() {
            source.add_archive(&files::read_file(root)?.bytes, None).with_location(root.display())?;
            return Ok(source);
        }
        for entry in files::walk_directory(root, files::is_dot_entry) {
            let entry = entry?;
            if entry.file_type().is_file()
                && let Ok(relative_path) = entry.path().strip_prefix(root)
            {
                let file = fs::File::open(entry.path()).with_location(entry.path().display())?;
                source.add_file(relative_path, file).with_location(entry.path().display())?;
            }
        }
        Ok(source)
    }

    fn add_file(&mut self, path: &Path, reader: impl Read) -> Result<(), InputError> {
        let is_archive = path.extension().is_some_and(|extension| extension == "tgz")
            && path.parent().is_some_and(|directory| directory.ends_with("charts"));
        if !is_archive && !is_template(path) && !is_value_file(path) && !path.ends_with("values.schema.json") {
            return Ok(());
        }
        let mut bytes = Vec::new();
        reader.take(self.remaining_bytes + 1).read_to_end(&mut bytes).map_err(InputError::new)?;
        let Some(remaining_bytes) = self.remaining_bytes.checked_sub(bytes.len() as u64) else {
            reject!("the chart is larger than the limit of 64 MiB")
        };
        self.remaining_bytes = remaining_bytes;
        if is_archive {
            return self.add_archive(&bytes, path.parent());
        }
        self.files.insert(path.to_owned(), bytes);
        Ok(())
    }

    /// An archive has one top-level directory. It is placed in `directory`, or becomes the root if that is `None`.
    fn add_archive(&mut self, bytes: &[u8], directory: Option<&Path>) -> Result<(), InputError> {
        for entry in tar::Archive::new(GzDecoder::new(bytes)).entries().map_err(InputError::new)? {
            let entry = entry.map_err(InputError::new)?;
            let entry_path = entry.path().map_err(InputError::new)?.into_owned();
            let components = entry_path.components().filter(|component| matches!(component, Component::Normal(_)));
            let relative_path: PathBuf = components.skip(usize::from(directory.is_none())).collect();
            if entry.header().entry_type().is_file() {
                self.add_file(&directory.unwrap_or(Path::new("")).join(relative_path), entry)?;
            }
        }
        Ok(())
    }

    pub fn iter_templates(&self) -> impl Iterator<Item = &str> {
        self.files.iter().filter(|(path, _)| is_template(path)).filter_map(|(_, bytes)| str::from_utf8(bytes).ok())
    }

    /// Returns `.Values` as the templates see it, by rendering a copy of the chart whose only template prints it.
    pub fn compute_values(&self, release: &Release<'_>) -> Result<Value, InputError> {
        let directory = tempfile::tempdir().with_location("cannot create a temporary directory")?;
        let template = (Path::new("templates/values.yaml"), b"values: {{ toJson .Values | quote }}\n".as_slice());
        let value_files = self.files.iter().filter(|(path, _)| is_value_file(path));
        for (path, bytes) in value_files.map(|(path, bytes)| (path.as_path(), bytes.as_slice())).chain([template]) {
            let path = directory.path().join(path);
            fs::create_dir_all(path.parent().unwrap_or(&path)).with_location(path.display())?;
            fs::write(&path, bytes).with_location(path.display())?;
        }
        let copy = Release { chart: &Chart::open(directory.path())?, helm_flags: Vec::new(), ..*release };
        let output = copy.run_template(&release.helm_flags, TIME_ZONES[0])?;
        let objects = chart::parse_sections(&chart::split_sections(&output)?)?;
        let json = objects.first().map_or("{}", |rendered| rendered.object["values"].as_text());
        serde_json::from_str(json).with_location("the chart's values")
    }

    /// Iterates over the file `name` of the chart and of each dependency that contains `path`, with the rest of `path`.
    fn iter_chart_files<'a>(
        &'a self,
        name: &'a str,
        path: &'a ValuePath,
    ) -> impl Iterator<Item = (SourceFile, Vec<&'a str>)> {
        let keys = path.to_keys();
        (0..keys.len()).filter_map(move |depth| {
            let directory: PathBuf = keys[..depth].iter().flat_map(|key| ["charts", key]).collect();
            let bytes = self.files.get(&directory.join(name))?.clone();
            Some((SourceFile { name: name.to_owned(), bytes }, keys[depth..].to_vec()))
        })
    }

    /// Returns the JSON schema of the value at `path`, or null if the chart has none.
    pub fn find_schema(&self, path: &ValuePath) -> Value {
        for (file, keys) in self.iter_chart_files("values.schema.json", path) {
            let root = file.parse_single_document().unwrap_or_default();
            let mut schema = &root;
            for key in keys {
                schema = resolve_reference(&root, &resolve_reference(&root, schema)["properties"][key]);
            }
            if schema.is_object() {
                return schema.clone();
            }
        }
        Value::Null
    }

    /// Returns the comment lines directly above the value at `path` in `values.yaml`.
    pub fn find_comment(&self, path: &ValuePath) -> Option<String> {
        self.iter_chart_files("values.yaml", path)
            .find_map(|(file, keys)| find_comment(&file.decode_text().ok()?, &keys))
    }
}

fn is_template(path: &Path) -> bool {
    path.components().any(|component| component.as_os_str() == "templates") && !path.ends_with("NOTES.txt")
}

fn is_value_file(path: &Path) -> bool {
    !is_template(path) && VALUE_FILE_NAMES.iter().any(|name| path.ends_with(name))
}

fn resolve_reference<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
    schema["$ref"].as_text().strip_prefix('#').and_then(|pointer| root.pointer(pointer)).unwrap_or(schema)
}

fn find_comment(text: &str, keys: &[&str]) -> Option<String> {
    let mut parents: Vec<(usize, &str)> = Vec::new();
    let mut comment_lines = Vec::new();
    for line in text.lines() {
        let content = line.trim_start();
        let indentation = line.len() - content.len();
        if content.starts_with('#') {
            comment_lines.push((indentation, content.trim_start_matches(['#', ' ', '-']).trim_end()));
            continue;
        }
        if let Some((key, _)) = content.split_once(':') {
            parents.retain(|(parent_indentation, _)| *parent_indentation < indentation);
            parents.push((indentation, key.trim_matches(['"', '\''])));
            if parents.iter().map(|(_, key)| key).eq(keys) {
                // A line that starts with `@` is a directive of a documentation generator.
                comment_lines
                    .retain(|(column, line)| *column == indentation && !line.is_empty() && !line.starts_with('@'));
                let lines: Vec<&str> = comment_lines.iter().map(|(_, line)| *line).collect();
                return Some(lines.join(" ")).filter(|comment| !comment.is_empty());
            }
        }
        comment_lines.clear();
    }
    None
}
