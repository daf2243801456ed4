//! Renders a chart with many sets of values, concurrently and at most once for each set.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::OsString,
    num::NonZero,
    rc::Rc,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::Value;

use crate::{
    error::InputError,
    manifest::SourceFile,
    object::{Json, ObjectId, pod},
    package::{
        bundle::sources::RenderedObject,
        input::chart::{self, Release, TIME_ZONES},
        manifests::hooks,
    },
    values::definition::ValuePath,
};

/// The chart values that replace the vendor's.
pub type Overrides = BTreeMap<ValuePath, Value>;

/// The objects without omitted hooks, or the message with which the chart rejects the values. Equal objects of
/// different renderings share one allocation.
pub type Rendering = Result<Vec<Rc<RenderedObject>>, String>;

/// The arguments of `helm template`, and the time zone.
type Invocation = (Vec<OsString>, &'static str);

/// The checksum annotations of the workloads' pod templates.
#[derive(Debug, Default)]
pub struct Checksums {
    /// The values in the rendering with the vendor's values, by workload and annotation key.
    base_values: BTreeMap<(ObjectId, String), String>,
    /// The keys of the annotations that had another value in any rendering, by workload.
    pub varying_keys: BTreeMap<ObjectId, BTreeSet<String>>,
}

impl Checksums {
    pub fn from_objects(objects: &[RenderedObject]) -> Self {
        let mut checksums = Self::default();
        for RenderedObject { object, .. } in objects {
            for (key, value) in list_checksums(object) {
                checksums.base_values.insert((ObjectId::from_object(object), key), value);
            }
        }
        checksums
    }

    /// Resets each checksum of `object` to its base value, so that renderings can be compared.
    fn reset_annotations(&mut self, object: &mut Value) {
        let id = ObjectId::from_object(object);
        for (key, value) in list_checksums(object) {
            let base_value = self.base_values.get(&(id.clone(), key.clone())).map_or("", String::as_str);
            if value != base_value
                && let Some(template) = pod::get_template_path(&id).and_then(|path| object.get_path_mut(path))
            {
                template.set_annotation(&key, base_value);
                self.varying_keys.entry(id.clone()).or_default().insert(key);
            }
        }
    }
}

fn list_checksums(workload: &Value) -> Vec<(String, String)> {
    let mut checksums = Vec::new();
    for (key, value) in pod::get_template(workload).get_metadata("annotations").iter_fields() {
        let text = value.as_text();
        let has_checksum_key =
            ["checksum", "hash", "sha", "digest"].iter().any(|term| key.to_lowercase().contains(term));
        if text.bytes().all(|byte| byte.is_ascii_hexdigit()) && text.len() >= if has_checksum_key { 8 } else { 40 } {
            checksums.push((key.clone(), text.to_owned()));
        }
    }
    checksums
}

pub struct HelmRunner<'a> {
    release: &'a Release<'a>,
    /// Whether a Secret's `data` is converted to `stringData`, in which a value can be found and substituted.
    decodes_secrets: bool,
    pub checksums: Checksums,
    objects_by_section: HashMap<(String, Vec<u8>), Rendering>,
    renderings: HashMap<Invocation, Rendering>,
}

impl<'a> HelmRunner<'a> {
    pub fn new(release: &'a Release<'a>, checksums: Checksums, decodes_secrets: bool) -> Self {
        Self { release, decodes_secrets, checksums, objects_by_section: HashMap::new(), renderings: HashMap::new() }
    }

    pub fn count_runs(&self) -> usize {
        self.renderings.len()
    }

    pub fn render(&mut self, overrides: &Overrides) -> Result<Rendering, InputError> {
        let invocation = (build_arguments(&self.release.helm_flags, overrides), TIME_ZONES[0]);
        Ok(self.run_invocations(&[invocation])?.pop().unwrap_or(Ok(Vec::new())))
    }

    pub fn render_all(&mut self, override_sets: &[Overrides]) -> Result<Vec<Rendering>, InputError> {
        let build_invocation = |overrides| (build_arguments(&self.release.helm_flags, overrides), TIME_ZONES[0]);
        self.run_invocations(&override_sets.iter().map(build_invocation).collect::<Vec<_>>())
    }

    /// Two equal sets of values are still rendered twice, so that a comparison detects random values.
    pub fn render_pairs(&mut self, pairs: &[[Overrides; 2]]) -> Result<Vec<[Rendering; 2]>, InputError> {
        let mut invocations = Vec::new();
        for [first, second] in pairs {
            let time_zone = TIME_ZONES[usize::from(first == second)];
            invocations.push((build_arguments(&self.release.helm_flags, first), time_zone));
            invocations.push((build_arguments(&self.release.helm_flags, second), TIME_ZONES[0]));
        }
        Ok(self.run_invocations(&invocations)?.as_chunks().0.to_vec())
    }

    fn run_invocations(&mut self, invocations: &[Invocation]) -> Result<Vec<Rendering>, InputError> {
        let missing: BTreeSet<&Invocation> =
            invocations.iter().filter(|invocation| !self.renderings.contains_key(*invocation)).collect();
        for (invocation, output) in run_concurrently(self.release, &Vec::from_iter(missing)) {
            let rendering = match output {
                Ok(output) => self.parse_output(&output)?,
                // Any other error, such as a killed process, says nothing about the values.
                Err(error) => Err(extract_chart_error(&error.0).ok_or(error)?),
            };
            self.renderings.insert(invocation.clone(), rendering);
        }
        Ok(invocations.iter().filter_map(|invocation| self.renderings.get(invocation).cloned()).collect())
    }

    fn parse_output(&mut self, output: &SourceFile) -> Result<Rendering, InputError> {
        let mut objects = Vec::new();
        for section in chart::split_sections(output)? {
            let key = (section.name.clone(), section.bytes.clone());
            let parsed = self.objects_by_section.entry(key).or_insert_with(|| {
                let mut section_objects = chart::parse_sections(&[section]).map_err(|error| error.0)?;
                section_objects
                    .retain(|rendered| !hooks::is_omitted_hook(&rendered.object, self.release.retained_hooks));
                for RenderedObject { object, .. } in &mut section_objects {
                    self.checksums.reset_annotations(object);
                    if self.decodes_secrets && ObjectId::from_object(object).is_secret() {
                        decode_secret(object);
                    }
                }
                Ok(section_objects.into_iter().map(Rc::new).collect())
            });
            match parsed {
                Ok(section_objects) => objects.extend_from_slice(section_objects),
                Err(message) => return Ok(Err(message.clone())),
            }
        }
        Ok(Ok(objects))
    }
}

fn run_concurrently<'a>(
    release: &Release<'_>,
    invocations: &[&'a Invocation],
) -> Vec<(&'a Invocation, Result<SourceFile, InputError>)> {
    let next_index = AtomicUsize::new(0);
    let run_worker = || {
        let mut outputs = Vec::new();
        while let Some(invocation) = invocations.get(next_index.fetch_add(1, Ordering::Relaxed)) {
            outputs.push((*invocation, release.run_template(&invocation.0, invocation.1)));
        }
        outputs
    };
    let thread_count = thread::available_parallelism().map_or(1, NonZero::get).min(invocations.len());
    thread::scope(|scope| {
        let workers: Vec<_> = (0..thread_count).map(|_| scope.spawn(run_worker)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap_or_default()).collect()
    })
}

/// Returns the chart's own message from the output of a failed `helm template`, on one line.
fn extract_chart_error(stderr: &str) -> Option<String> {
    let (_, message) = stderr.split_once("Error: ")?;
    let message = message.split("Use --debug").next().unwrap_or(message);
    let message = match message.split_once("): ") {
        Some((location, cause)) if location.starts_with("execution error at") => cause,
        _ => message,
    };
    Some(message.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(400).collect())
}

fn decode_secret(secret: &mut Value) {
    let mut entries = Vec::new();
    for (key, value) in secret["data"].iter_fields().filter(|(key, _)| secret["stringData"][key].is_null()) {
        // A single newline is a placeholder only in its encoded form.
        if let Some(Ok(bytes)) = value.as_str().map(|text| BASE64.decode(text))
            && let Ok(text) = String::from_utf8(bytes)
            && text != "\n"
        {
            entries.push((key.clone(), text));
        }
    }
    for (key, text) in entries {
        secret.remove_path(&["data", &key]);
        secret.set_path(&["stringData", &key], text);
    }
    if secret["data"].iter_fields().next().is_none() {
        secret.remove_path(&["data"]);
    }
}

/// Passes `overrides` as `--set-json`, which Helm parses like a values file. Helm applies `--set` and `--set-string`
/// later, so their assignments to the same paths are removed from `vendor_flags`.
pub fn build_arguments(vendor_flags: &[OsString], overrides: &Overrides) -> Vec<OsString> {
    let keys: Vec<String> =
        overrides.keys().map(|path| path.to_string().replace(',', "\\,").replace('=', "\\=")).collect();
    let is_overridden = |assignment: &str| {
        keys.iter().any(|key| assignment.strip_prefix(key).is_some_and(|rest| rest.starts_with(['=', '.', '['])))
    };
    let mut arguments = Vec::new();
    for flag in vendor_flags {
        match flag.to_str().and_then(|text| text.split_once('=')) {
            Some((name @ ("--set" | "--set-string"), assignments)) => {
                for assignment in split_assignments(assignments).filter(|assignment| !is_overridden(assignment)) {
                    arguments.push(format!("{name}={assignment}").into());
                }
            }
            _ => arguments.push(flag.clone()),
        }
    }
    for (key, value) in keys.iter().zip(overrides.values()) {
        arguments.push(format!("--set-json={key}={value}").into());
    }
    arguments
}

/// Splits at each comma that is neither escaped nor inside a `={a,b}` list.
fn split_assignments(text: &str) -> impl Iterator<Item = &str> {
    let mut previous = ' ';
    let mut is_in_list = false;
    text.split(move |character| {
        let is_escaped = previous == '\\';
        match character {
            '{' if previous == '=' => is_in_list = true,
            '}' if !is_escaped => is_in_list = false,
            _ => {}
        }
        previous = if is_escaped { ' ' } else { character };
        character == ',' && !is_escaped && !is_in_list
    })
}
