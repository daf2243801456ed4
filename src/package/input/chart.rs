//! Renders a chart with the `helm` on `PATH`, and verifies that the output is deterministic.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::capture_output;
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest,
    manifest::{SourceFile, parse::ParseLimits},
    object::Json,
    package::{
        bundle::sources::{RenderedObject, RenderedObjects},
        manifests::{hooks, namespace_references::NAMESPACE_PLACEHOLDER},
    },
};

pub struct Chart {
    path: PathBuf,
}

impl Chart {
    pub fn open(path: &Path) -> Result<Self, InputError> {
        // Fail if `path` does not exist: helm would interpret it as a remote chart reference and download the chart.
        Ok(Self { path: path.canonicalize().with_location(path.display())? })
    }

    /// Returns the parsed `Chart.yaml`.
    pub fn read_metadata(&self) -> Result<Value, InputError> {
        capture_output(Command::new("helm").args(["show", "chart"]).arg(&self.path), "--chart")?.parse_single_document()
    }

    /// Reads the file at `relative_path`. Returns `None` if the file is unreadable or outside the chart directory.
    pub fn read_file(&self, relative_path: &str) -> Option<SourceFile> {
        let path = self.path.join(relative_path).canonicalize().ok().filter(|path| path.starts_with(&self.path))?;
        manifest::files::read_file(&path).ok()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Two time zones that are 26 hours apart, so that a template that uses the local date produces different outputs.
pub const TIME_ZONES: [&str; 2] = ["Etc/GMT+12", "Etc/GMT-14"];

/// A chart, with the arguments with which the vendor renders it.
pub struct Release<'a> {
    pub chart: &'a Chart,
    pub name: &'a str,
    pub helm_flags: Vec<OsString>,
    pub retained_hooks: &'a [String],
}

impl Release<'_> {
    pub fn run_template(&self, helm_flags: &[OsString], time_zone: &str) -> Result<SourceFile, InputError> {
        let mut command = Command::new("helm");
        command.args(["template", self.name]).arg(&self.chart.path);
        command.args(["--include-crds", "--namespace", NAMESPACE_PLACEHOLDER]);
        // The process is short-lived, and Go's default garbage collection takes a third of its time.
        command.env("GOGC", "400");
        capture_output(command.args(helm_flags).env("TZ", time_zone), "--chart")
    }

    /// Runs `helm template` with `helm_flags` at least twice, and fails if the outputs differ. Differences in hooks
    /// that are omitted from the bundle are ignored.
    pub fn render_objects(&self, helm_flags: &[OsString]) -> Result<RenderedObjects, InputError> {
        let (first_result, second_result) = thread::scope(|scope| {
            let second_thread = scope.spawn(|| self.run_template(helm_flags, TIME_ZONES[1]));
            let first_result = self.run_template(helm_flags, TIME_ZONES[0]);
            (first_result, second_thread.join().unwrap_or_else(|_| Err(InputError::new("cannot run helm"))))
        });
        let first_output = first_result?;
        let mut other_outputs = vec![second_result?];
        // Concurrent runs can produce the same timestamp, so render again after the clock has advanced by a second.
        if contains_current_timestamp(&first_output.decode_text()?) {
            thread::sleep(Duration::from_secs(1));
            other_outputs.push(self.run_template(helm_flags, TIME_ZONES[0])?);
        }
        let objects = parse_sections(&split_sections(&first_output)?)?;
        for output in other_outputs.iter().filter(|output| **output != first_output) {
            reject_differences(&objects, &parse_sections(&split_sections(output)?)?, self.retained_hooks)?;
        }
        Ok(objects)
    }
}

/// Returns whether `text` contains the current UTC date or the leading digits of the current Unix time.
fn contains_current_timestamp(text: &str) -> bool {
    let now = Timestamp::now();
    let timestamp_prefixes = [
        now.strftime("%Y-%m-%d").to_string(),
        now.strftime("%Y%m%d").to_string(),
        (now.as_second() / 10_000).to_string(),
    ];
    timestamp_prefixes.iter().any(|prefix| text.contains(prefix))
}

/// Splits the output of `helm template`, in which a `# Source: TEMPLATE_PATH` comment precedes each document.
pub fn split_sections(output: &SourceFile) -> Result<Vec<SourceFile>, InputError> {
    let text = format!("\n{}", output.decode_text()?);
    let mut files = Vec::new();
    for (index, section) in text.split("\n# Source: ").enumerate() {
        let (template_path, content) = match section.split_once('\n') {
            Some(path_and_content) if index > 0 => path_and_content,
            _ => ("chart.yaml", section),
        };
        files.push(SourceFile { name: template_path.trim().to_owned(), bytes: content.into() });
    }
    Ok(files)
}

pub fn parse_sections(sections: &[SourceFile]) -> Result<RenderedObjects, InputError> {
    let objects = manifest::parse_objects_with_limits(sections, &mut ParseLimits::with_duplicate_keys_allowed())?;
    Ok(objects
        .into_iter()
        .map(|(origin, object)| {
            RenderedObject::new(origin.rsplit_once(':').map_or("", |(file, _)| file).to_owned(), object)
        })
        .collect())
}

fn reject_differences(
    first_objects: &RenderedObjects,
    second_objects: &RenderedObjects,
    retained_hooks: &[String],
) -> Result<(), InputError> {
    let is_packaged = |rendered: &&RenderedObject| !hooks::is_omitted_hook(&rendered.object, retained_hooks);
    let first_objects: Vec<_> = first_objects.iter().filter(is_packaged).collect();
    let second_objects: Vec<_> = second_objects.iter().filter(is_packaged).collect();
    let mut differences = Vec::new();
    for (RenderedObject { file, object, .. }, second) in first_objects.iter().zip(&second_objects) {
        let paths: Vec<String> =
            json_patch::diff(object, &second.object).iter().map(|operation| operation.path().to_string()).collect();
        if !paths.is_empty() {
            differences.push(format!(
                "\n  {file}: {} {}, at {}",
                object.get_kind(),
                object.get_name(),
                paths.join(", ")
            ));
        }
    }
    if !differences.is_empty() || first_objects.len() != second_objects.len() {
        reject!(
            "the chart's output is not deterministic, possibly because of random values, generated certificates or timestamps:{}\n\
             The generated value would be shared by all installations and would change with each release. Use --set or \
             --values to disable the generation or set a constant value, or generate the value on the cluster at runtime",
            differences.concat()
        );
    }
    Ok(())
}
