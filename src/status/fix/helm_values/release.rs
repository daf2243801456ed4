//! Decodes the Secret in which Helm stores a release.

use std::{collections::BTreeMap, io::Read};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use flate2::read::GzDecoder;
use serde::Deserialize;
use serde_json::Value;

use super::{
    ObjectKeys, ReleaseValues, ValuesKey, format_object_name,
    template::{ChartTemplates, TemplateReferences, is_toleration_key},
};
use crate::{
    manifest::parse::{ParseLimits, parse_documents},
    object::{Json, ObjectId, kinds::Resource, pod},
    toleration::Toleration,
};

/// A Secret has at most 1 MiB, which no real release compresses from more than this.
const MAX_RELEASE_BYTES: u64 = 64 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Release {
    name: String,
    chart: Chart,
    /// The values that the user has set.
    config: Value,
    manifest: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Chart {
    metadata: Value,
    templates: Option<Vec<TemplateFile>>,
    /// The defaults, including those of subcharts.
    values: Value,
}

#[derive(Deserialize)]
struct TemplateFile {
    name: String,
    /// Base64.
    data: Option<String>,
}

/// One document of a release's manifest.
struct RenderedObject<'a> {
    id: ObjectId,
    /// The values key of each nested subchart. Empty for the top chart.
    subchart_path: Vec<&'a str>,
    /// The path of the template in its chart.
    template_path: &'a str,
}

impl ReleaseValues {
    /// Returns `None` if `secret` is not a release. No error is returned, because its message could quote a value.
    pub fn from_secret(secret: &Value) -> Option<Self> {
        let compressed = BASE64.decode(BASE64.decode(secret["data"]["release"].as_text()).ok()?).ok()?;
        let mut json = Vec::new();
        GzDecoder::new(&compressed[..]).take(MAX_RELEASE_BYTES).read_to_end(&mut json).ok()?;
        Self::from_json(&json)
    }

    pub(super) fn from_json(json: &[u8]) -> Option<Self> {
        let Release { name, chart, config, manifest } = serde_json::from_slice(json).ok()?;
        let mut values = chart.values;
        if config.is_object() {
            json_patch::merge(&mut values, &config);
        }
        let mut texts = Vec::new();
        for TemplateFile { name, data } in chart.templates.into_iter().flatten() {
            texts.push((name, String::from_utf8_lossy(&BASE64.decode(data.unwrap_or_default()).ok()?).into_owned()));
        }
        let mut templates = ChartTemplates::default();
        for (path, text) in &texts {
            templates.add_file(path, text);
        }
        let mut all_paths = Vec::new();
        collect_toleration_paths(&values, &mut Vec::new(), &mut all_paths);
        let rendered: Vec<RenderedObject<'_>> =
            manifest.split("---\n# Source: ").filter_map(RenderedObject::parse).collect();
        let mut objects = BTreeMap::new();
        for object in &rendered {
            let references = templates
                .find_references(object.template_path, &object.id.kind)
                .filter(|_| object.subchart_path.is_empty());
            let referenced_paths = references.and_then(|references| select_referenced_paths(references, &all_paths));
            let is_in_chart = |path: &&Vec<String>| {
                let is_in_subchart = |other: &RenderedObject<'_>| {
                    other.subchart_path.len() > object.subchart_path.len() && has_prefix(path, &other.subchart_path)
                };
                has_prefix(path, &["global"])
                    || (has_prefix(path, &object.subchart_path) && !rendered.iter().any(is_in_subchart))
            };
            let is_other_workload = |other: &RenderedObject<'_>| {
                other.id != object.id
                    && other.subchart_path == object.subchart_path
                    && pod::get_template_path(&other.id).is_some()
            };
            let is_repeated = rendered.iter().any(|other| {
                other.id != object.id
                    && other.id.kind == object.id.kind
                    && (&other.subchart_path, other.template_path) == (&object.subchart_path, object.template_path)
            });
            let are_referenced = referenced_paths.is_some();
            let paths = referenced_paths.unwrap_or_else(|| all_paths.iter().filter(is_in_chart).cloned().collect());
            let keys = paths.into_iter().map(|path| ValuesKey::from_values(&values, path)).collect();
            let object_keys = ObjectKeys {
                keys,
                are_referenced,
                is_repeated,
                is_only_workload: !rendered.iter().any(is_other_workload),
            };
            objects.insert(format_object_name(&object.id), object_keys);
        }
        Some(Self { product_name: format!("{name} {}", chart.metadata["name"].as_text()), objects })
    }
}

impl<'a> RenderedObject<'a> {
    /// `text` starts with the path in the `# Source:` comment. Returns `None` unless it is a workload or a custom resource.
    fn parse(text: &'a str) -> Option<Self> {
        let (source_path, yaml) = text.split_once('\n')?;
        if yaml.lines().any(|line| line == "kind: CustomResourceDefinition") {
            return None;
        }
        let object =
            parse_documents(yaml, &mut ParseLimits::with_duplicate_keys_allowed()).ok()?.into_iter().next()?.value;
        let id = ObjectId::from_object(&object);
        if pod::get_template_path(&id).is_none() && Resource::find_builtin(object.get_api_version(), &id.kind).is_some()
        {
            return None;
        }
        let (_, mut template_path) = source_path.split_once('/')?;
        let mut subchart_path = Vec::new();
        while let Some((name, rest)) = template_path.strip_prefix("charts/").and_then(|path| path.split_once('/')) {
            subchart_path.push(name);
            template_path = rest;
        }
        Some(Self { id, subchart_path, template_path })
    }
}

impl ValuesKey {
    fn from_values(values: &Value, path: Vec<String>) -> Self {
        let value = path.iter().fold(values, |value, key| &value[key]);
        // Many charts have `{}` or `""` as the default of a list.
        let is_unset = value == "" || value.as_object().is_some_and(serde_json::Map::is_empty);
        let is_toleration = |entry: &Toleration| {
            entry
                .to_value()
                .iter_fields()
                .all(|(name, _)| ["key", "operator", "value", "effect", "tolerationSeconds"].contains(&name.as_str()))
        };
        let list = if is_unset { Some(Vec::new()) } else { Toleration::parse_list(value).ok() };
        let is_in_list = path.iter().any(|key| key.ends_with(']'));
        Self { path, tolerations: list.filter(|list| !is_in_list && list.iter().all(is_toleration)) }
    }
}

/// Returns `None` unless `references` show every key that the template may read.
fn select_referenced_paths(references: TemplateReferences, all_paths: &[Vec<String>]) -> Option<Vec<Vec<String>>> {
    let TemplateReferences { mut direct_paths, included_paths, has_relative_reference, has_unknown_include } =
        references;
    if has_relative_reference
        || !included_paths.iter().all(|path| all_paths.contains(path) || direct_paths.contains(path))
    {
        return None;
    }
    direct_paths.extend(included_paths);
    (!direct_paths.is_empty() || !has_unknown_include).then(|| Vec::from_iter(direct_paths))
}

fn collect_toleration_paths(value: &Value, path: &mut Vec<String>, paths: &mut Vec<Vec<String>>) {
    for (key, child) in value.iter_fields() {
        path.push(key.clone());
        if child.iter_fields().next().is_some() {
            collect_toleration_paths(child, path, paths);
        } else if is_toleration_key(key) && !child.is_boolean() && !child.is_number() {
            paths.push(path.clone());
        } else {
            for (index, item) in child.as_items().iter().enumerate() {
                path.pop();
                path.push(format!("{key}[{index}]"));
                collect_toleration_paths(item, path, paths);
            }
        }
        path.pop();
    }
}

fn has_prefix(path: &[String], prefix: &[&str]) -> bool {
    path.len() >= prefix.len() && path.iter().zip(prefix).all(|(key, expected)| key == expected)
}
