//! Replaces each image tag with its digest, because a mirror registry is used only for pulls by digest.

use std::collections::{BTreeMap, BTreeSet};

use oci_client::Reference;
use serde_json::json;

use super::{ImageFinder, build_finder, ensure_related_image, get_short_name, is_pinned};
use crate::{
    error::{ErrorLocation, InputError},
    object::Json,
    package::builder::BundleBuilder,
    settings::arguments::SidecarArguments,
};

pub fn pin_images(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let Some(resolve_digests) = builder.options.digest_resolver else { return Ok(()) };
    let finder = build_finder(builder);
    // The images of the CSV's Deployments must also be in `relatedImages` to be mirrored.
    for image in [&builder.csv, &builder.pod_spec].map(|value| finder.find_images(value)).concat() {
        ensure_related_image(builder, &image, get_short_name(&image));
    }
    let finder = build_finder(builder);
    let mut unpinned_images = BTreeSet::new();
    replace_all_images(builder, &finder, &mut |image| {
        if !is_pinned(image) {
            unpinned_images.insert(image.to_owned());
        }
        None
    });
    let mut pinned_images = BTreeMap::new();
    for (image, digest) in resolve_digests(&unpinned_images)? {
        // Always include the registry, because a cluster can resolve a short name against several registries.
        let reference: Reference = image.parse().with_location(&image)?;
        let pinned_image = format!("{}/{}@{digest}", reference.registry(), reference.repository());
        builder.notes.push(format!("pinned {image} to {pinned_image}"));
        pinned_images.insert(image, pinned_image);
    }
    replace_all_images(builder, &finder, &mut |image| pinned_images.get(image).cloned());
    Ok(())
}

fn replace_all_images(
    builder: &mut BundleBuilder<'_>,
    finder: &ImageFinder,
    edit: &mut dyn FnMut(&str) -> Option<String>,
) {
    let mut sidecar = json!({"args": builder.arguments.as_tokens(), "env": builder.env.values().collect::<Vec<_>>()});
    for value in [&mut builder.csv, &mut builder.pod_spec, &mut sidecar] {
        finder.replace_images(value, edit);
    }
    for object in builder.iter_objects_mut() {
        finder.replace_images(object, edit);
    }
    if let Some(image) = edit(&builder.sidecar_image) {
        builder.sidecar_image = image;
    }
    builder.arguments =
        SidecarArguments::new(sidecar["args"].as_items().iter().map(|token| token.as_text().to_owned()).collect());
    for (entry, updated_entry) in builder.env.values_mut().zip(sidecar["env"].as_items()) {
        entry.clone_from(updated_entry);
    }
}
