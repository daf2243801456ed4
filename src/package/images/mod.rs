//! Replaces image references with `RELATED_IMAGE_*` variables and lists them in the CSV's `relatedImages`, so that
//! mirroring tools find the images and a Subscription can override them.

mod find;
pub mod lock;
pub mod pin;
pub mod registry;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use self::find::{ImageFinder, iter_pod_images};
use super::{
    builder::BundleBuilder,
    bundle,
    bundle::{Bundle, POD_SPEC_PATH, sources},
    findings::{FindingId, Findings, REPACKAGE_FIX},
    packaged_sidecar,
    packaged_sidecar::{BundleContents, EXCLUDED_REFERENCES_ANNOTATION, PackagedSidecar},
};
use crate::{
    error::InputError,
    manifest::Manifest,
    object::{Json, keys, pod},
    settings::RELATED_IMAGE_PREFIX,
};

const RELATED_IMAGES_PATH: [&str; 2] = ["spec", "relatedImages"];

fn iter_related_images(csv: &Value) -> impl Iterator<Item = &str> {
    csv.get_path(&RELATED_IMAGES_PATH).as_items().iter().map(|entry| entry["image"].as_text())
}

pub fn is_digest(text: &str) -> bool {
    text.strip_prefix("sha256:").is_some_and(|hex| hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn is_pinned(image: &str) -> bool {
    image.split_once('@').is_some_and(|(_, digest)| is_digest(digest))
}

/// Returns the last path component of `image`, without the tag or digest.
pub fn get_short_name(image: &str) -> &str {
    let last_component = image.split('@').next().and_then(|name| name.rsplit('/').next());
    last_component.and_then(|component| component.split(':').next()).unwrap_or(image)
}

/// Returns the `RELATED_IMAGE_*` variable name for the `relatedImages` entry `entry_name`.
pub fn format_variable_name(entry_name: &str) -> String {
    let suffix = entry_name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    format!("{RELATED_IMAGE_PREFIX}{suffix}")
}

fn iter_container_images<'a>(objects: impl Iterator<Item = &'a Value>) -> impl Iterator<Item = &'a str> {
    objects.map(pod::get_spec).flat_map(iter_pod_images).map(|(_, image)| image)
}

fn build_finder(builder: &BundleBuilder<'_>) -> ImageFinder {
    ImageFinder::new(
        iter_container_images(builder.iter_objects()).chain(iter_related_images(&builder.csv)),
        builder.iter_option_values(EXCLUDED_REFERENCES_ANNOTATION),
    )
}

/// Returns the name of the `relatedImages` entry for `image`. Adds a missing entry, with a unique name based on
/// `default_name`.
pub fn ensure_related_image(builder: &mut BundleBuilder<'_>, image: &str, default_name: &str) -> String {
    let entries = builder.csv.get_path(&RELATED_IMAGES_PATH).as_items();
    if let Some(entry) = entries.iter().find(|entry| entry["image"] == image) {
        let name = entry["name"].as_text();
        return if name.is_empty() { default_name.to_owned() } else { name.to_owned() };
    }
    let used_names: BTreeSet<&str> = entries.iter().map(|entry| entry["name"].as_text()).collect();
    let name = find_unused_name(default_name, "-", |name| !used_names.contains(name));
    builder.notes.push(format!("added {name} to relatedImages"));
    builder.csv.push_item(&RELATED_IMAGES_PATH, json!({"name": name, "image": image}));
    name
}

fn find_unused_name(base_name: &str, separator: &str, is_available: impl Fn(&str) -> bool) -> String {
    let mut name = base_name.to_owned();
    let mut counter = 1;
    while !is_available(&name) {
        counter += 1;
        name = format!("{base_name}{separator}{counter}");
    }
    name
}

#[allow(clippy::unnecessary_wraps, reason = "the signature must match `PackagingStep`")]
pub fn add_related_images(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    builder
        .stored_options
        .entry(EXCLUDED_REFERENCES_ANNOTATION)
        .or_default()
        .extend(builder.options.excluded_references.iter().cloned());
    remove_unused_related_images(builder);
    for (name, image) in &builder.options.related_images {
        builder.csv.upsert_named_item(&RELATED_IMAGES_PATH, json!({"name": name, "image": image}));
    }
    for (name, entry) in builder.env.clone() {
        if let Some(suffix) = name.strip_prefix(RELATED_IMAGE_PREFIX)
            && let Some(image) = entry["value"].as_str()
        {
            ensure_related_image(builder, image, &suffix.to_lowercase().replace('_', "-"));
        }
    }
    replace_images_with_variables(builder);
    ensure_related_image(builder, &builder.sidecar_image.clone(), keys::PROGRAM_NAME);
    Ok(())
}

/// Removes the `relatedImages` entries that a previous `package` run added and that are no longer referenced, so that
/// their names can be reused.
fn remove_unused_related_images(builder: &mut BundleBuilder<'_>) {
    let previous_sidecar = builder.get_previous_sidecar();
    let mut unused_images: Vec<&str> = previous_sidecar["env"]
        .as_items()
        .iter()
        .filter(|entry| entry["name"].as_text().starts_with(RELATED_IMAGE_PREFIX))
        .map(|entry| &entry["value"])
        .chain([&previous_sidecar["image"]])
        .filter_map(Value::as_str)
        .collect();
    if unused_images.is_empty() {
        return;
    }
    let csv_values = json!([
        builder.csv.get_path(&bundle::INSTALL_SPEC_PATH),
        builder.pod_spec,
        builder.env,
        {"containers": [{"image": builder.sidecar_image}]},
    ]);
    let finder = build_finder(builder);
    let referenced_images: BTreeSet<String> =
        builder.iter_objects().chain([&csv_values]).flat_map(|object| finder.find_images(object)).collect();
    unused_images.retain(|image| {
        !referenced_images.contains(*image) && !builder.env.values().any(|entry| entry["value"] == *image)
    });
    if let Some(entries) = builder.csv.get_path_mut(&RELATED_IMAGES_PATH).and_then(Value::as_array_mut) {
        for entry in entries.extract_if(.., |entry| unused_images.contains(&entry["image"].as_text())) {
            builder.notes.push(format!("removed the unused image {} from relatedImages", entry["image"].as_text()));
        }
    }
}

/// An occurrence of an image reference in a manifest.
struct ImageOccurrence {
    image: String,
    /// The name for a new `relatedImages` entry: the container name, or else the short name of `image`.
    default_name: String,
    /// Whether variable substitution is disabled for the manifest.
    is_verbatim: bool,
}

/// Returns the container images first, because container names are the most descriptive `relatedImages` names.
fn collect_image_occurrences<'a>(
    manifests: impl Iterator<Item = &'a Manifest>,
    finder: &ImageFinder,
) -> Vec<ImageOccurrence> {
    let manifests: Vec<&Manifest> = manifests.collect();
    let mut occurrences = Vec::new();
    for manifest in &manifests {
        for (container_name, image) in iter_pod_images(pod::get_spec(&manifest.object)) {
            occurrences.push(ImageOccurrence {
                image: image.to_owned(),
                default_name: container_name.to_owned(),
                is_verbatim: manifest.directives.is_verbatim,
            });
        }
    }
    for manifest in manifests {
        for image in finder.find_images(&manifest.object) {
            let default_name = get_short_name(&image).to_owned();
            occurrences.push(ImageOccurrence { image, default_name, is_verbatim: manifest.directives.is_verbatim });
        }
    }
    occurrences
}

fn replace_images_with_variables(builder: &mut BundleBuilder<'_>) {
    let finder = build_finder(builder);
    let mut env_values: BTreeMap<String, Value> = pod::iter_containers(&builder.pod_spec)
        .flat_map(|container| container["env"].as_items())
        .chain(builder.env.values())
        .map(|entry| (entry["name"].as_text().to_owned(), entry["value"].clone()))
        .collect();
    let mut variables_by_image: BTreeMap<String, String> = BTreeMap::new();
    // The default variants are first, so that exposing a setting renames no variable.
    let mut occurrences =
        collect_image_occurrences(builder.iter_manifests().filter(|manifest| manifest.is_in_combination(0)), &finder);
    occurrences.extend(collect_image_occurrences(
        builder.iter_manifests().filter(|manifest| !manifest.is_in_combination(0)),
        &finder,
    ));
    for ImageOccurrence { image, default_name, is_verbatim } in occurrences {
        if variables_by_image.contains_key(&image) {
            continue;
        }
        let entry_name = ensure_related_image(builder, &image, &default_name);
        if !is_verbatim {
            let variable_name = find_unused_name(&format_variable_name(&entry_name), "_", |name| {
                env_values.get(name).is_none_or(|value| *value == image)
            });
            builder.notes.push(format!("replaced {image} with the variable {variable_name}"));
            builder.env.insert(variable_name.clone(), json!({"name": variable_name, "value": image}));
            env_values.insert(variable_name.clone(), image.as_str().into());
            variables_by_image.insert(image, variable_name);
        }
    }
    for object in sources::iter_templated_objects_mut(&mut builder.manifest_files) {
        finder.replace_images(object, &mut |image| Some(format!("${{{}}}", variables_by_image.get(image)?)));
    }
}

fn iter_excluded_references(bundle: &Bundle) -> impl Iterator<Item = &str> {
    bundle
        .iter_objects()
        .flat_map(|(_, object)| packaged_sidecar::iter_option_values(object, EXCLUDED_REFERENCES_ANNOTATION))
}

/// Returns the images in the rendered manifests that are missing from `relatedImages`, and so would not be mirrored.
pub fn find_unlisted_images(sidecar: &PackagedSidecar<'_>, contents: &BundleContents) -> BTreeSet<String> {
    let related_images: BTreeSet<&str> = iter_related_images(sidecar.bundle.get_csv()).collect();
    let finder = ImageFinder::new(
        iter_container_images(contents.objects.iter()).chain(related_images.iter().copied()),
        iter_excluded_references(sidecar.bundle),
    );
    contents
        .objects
        .iter()
        .flat_map(|object| finder.find_images(object))
        .filter(|image| !related_images.contains(image.as_str()))
        .collect()
}

fn report_unlisted_image(image: &str, file: &str, fix: &str, findings: &mut Findings) {
    findings.add_finding(FindingId::ImageNotRelated, file, format!("the image {image} is not in relatedImages"), fix);
}

pub fn check_related_images(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    for image in find_unlisted_images(sidecar, contents) {
        report_unlisted_image(&image, sidecar.config_map.0, REPACKAGE_FIX, findings);
    }
}

/// Checks that each image in the CSV is in `relatedImages`, and that every image is pinned. `unlisted_images` is the
/// result of [`find_unlisted_images`]; all other images of the manifests occur in the CSV.
pub fn check_certified_images(bundle: &Bundle, unlisted_images: BTreeSet<String>, findings: &mut Findings) {
    let csv = bundle.get_csv();
    let deployment_images = bundle::get_deployments(csv)
        .iter()
        .flat_map(|deployment| iter_pod_images(deployment.get_path(&POD_SPEC_PATH)))
        .map(|(_, image)| image);
    let finder = ImageFinder::new(deployment_images.chain(iter_related_images(csv)), iter_excluded_references(bundle));
    let csv_images: BTreeSet<String> = finder.find_images(csv).into_iter().collect();
    for image in &csv_images {
        if !iter_related_images(csv).any(|related_image| related_image == image) {
            let fix = "add the image to spec.relatedImages, or run package with --pin";
            report_unlisted_image(image, &bundle.csv_file, fix, findings);
        }
    }
    for image in csv_images.into_iter().chain(unlisted_images).filter(|image| !is_pinned(image)) {
        let message = format!("the image {image} has no digest, or the digest is malformed");
        let fix = "run package with --pin, or specify the image as NAME@sha256:DIGEST";
        findings.add_finding(FindingId::ImageNotPinned, &bundle.csv_file, message, fix);
    }
}
