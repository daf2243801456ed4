//! Finds image references in objects, including in container arguments, env values and ConfigMap data. Heuristics
//! exclude strings with similar syntax, such as `example.com/gpu:1`, `example.com/key:NoSchedule` and
//! `namespace/service:80`.

use std::collections::BTreeSet;

use oci_client::Reference;
use serde_json::Value;

use crate::{
    object::{Json, ObjectId, pod},
    package::{strings, strings::StringContext},
    settings::RELATED_IMAGE_PREFIX,
};

#[derive(Debug, Default)]
pub struct ImageFinder {
    /// The strings that are known to be image references.
    known_images: BTreeSet<String>,
    /// The first path component (registry or organization) of each entry in `known_images`.
    known_prefixes: BTreeSet<String>,
    /// The strings that the user excluded with `--not-image`.
    excluded_references: BTreeSet<String>,
}

/// Returns the name and image of each container in `pod_spec`, skipping images that are empty or contain a variable.
pub fn iter_pod_images(pod_spec: &Value) -> impl Iterator<Item = (&str, &str)> {
    pod::iter_containers(pod_spec)
        .map(|container| (container["name"].as_text(), container["image"].as_text()))
        .filter(|(_, image)| is_literal(image))
}

fn is_literal(image: &str) -> bool {
    !image.is_empty() && !image.contains('$')
}

impl ImageFinder {
    pub fn new<'a>(
        known_images: impl Iterator<Item = &'a str>,
        excluded_references: impl Iterator<Item = &'a str>,
    ) -> Self {
        let known_images: BTreeSet<String> = known_images.map(str::to_owned).collect();
        let known_prefixes =
            known_images.iter().filter_map(|image| Some(image.split_once('/')?.0.to_owned())).collect();
        Self { known_images, known_prefixes, excluded_references: excluded_references.map(str::to_owned).collect() }
    }

    pub fn find_images(&self, object: &Value) -> Vec<String> {
        let mut images = Vec::new();
        self.replace_images(&mut object.clone(), &mut |image| {
            images.push(image.to_owned());
            None
        });
        images
    }

    /// Replaces each image reference in `object` for which `edit` returns a replacement.
    pub fn replace_images(&self, object: &mut Value, edit: &mut dyn FnMut(&str) -> Option<String>) {
        let id = ObjectId::from_object(object);
        strings::replace_strings(object, &mut |context, text| {
            let is_image_field =
                matches!(context.path, [.., "containers" | "initContainers" | "relatedImages", "image"])
                    || (context.label.starts_with(RELATED_IMAGE_PREFIX) && context.is_argument_or_env());
            // An unqualified name such as `nginx` can also be a label value or a container name.
            let is_known_image =
                self.known_images.contains(text) && (text.contains(['/', ':']) || context.label == "image");
            if (is_image_field && is_literal(text)) || is_known_image {
                return edit(text);
            }
            let is_csv_annotation = id.kind == "ClusterServiceVersion"
                && matches!(context.path, ["metadata", "annotations", key] if *key != "containerImage");
            let should_search = is_csv_annotation
                || (id.is_kind("", "ConfigMap") && matches!(context.path, ["data", _]))
                || context.is_argument_or_env()
                || context.label.to_ascii_lowercase().ends_with("image");
            if !should_search {
                return None;
            }
            let mut edits = Vec::new();
            for (offset, token) in find_candidates(text) {
                if self.excluded_references.contains(token) {
                    continue;
                }
                let is_image = if is_csv_annotation {
                    is_qualified(token)
                } else {
                    self.is_image(token, context, &text[..offset])
                };
                if is_image && let Some(replacement) = edit(token) {
                    edits.push((offset..offset + token.len(), replacement));
                }
            }
            strings::replace_ranges(text, edits)
        });
    }

    /// Returns whether `token`, which contains a colon and follows `preceding_text`, is probably an image reference.
    /// A name without a tag or digest never matches, because the tag can be in a separate field.
    fn is_image(&self, token: &str, context: StringContext<'_>, preceding_text: &str) -> bool {
        if self.known_images.contains(token) {
            return true;
        }
        let Some((name, tag)) = token.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) else { return false };
        let first_component = name.split_once('/').map(|(component, _)| component);
        let starts_with_digit = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
        let is_version = match tag.strip_prefix('v') {
            Some(version) => starts_with_digit(version),
            None => tag == "latest" || (starts_with_digit(tag) && tag.contains('.')),
        };
        let is_port = tag.parse::<u16>().is_ok_and(|port| port >= 80);
        let has_host_and_organization =
            first_component.is_some_and(|host| host.contains(['.', ':'])) && name.matches('/').count() > 1;
        let preceding_token = context.get_preceding_token(preceding_text);
        let is_likely_image = name.contains("@sha")
            || ["image", "images", "img"].iter().any(|suffix| preceding_token.ends_with(suffix))
            || first_component.is_some_and(|component| {
                is_version
                    || preceding_token.contains("image")
                    || (!is_port && (has_host_and_organization || self.known_prefixes.contains(component)))
            });
        is_likely_image && !tag.ends_with("NoSchedule") && tag != "NoExecute" && token.parse::<Reference>().is_ok()
    }
}

/// Returns whether `token` is an image reference with a registry and a tag. Red Hat certification pins every such
/// string in CSV annotations, including `alm-examples`.
fn is_qualified(token: &str) -> bool {
    token.split_once('/').is_some_and(|(host, path)| host.contains('.') && path.contains(':'))
        && token.parse::<Reference>().is_ok()
}

/// Returns the byte offset and content of each token in `text` that contains a colon. Skips comment lines and tokens
/// adjacent to template syntax, such as `$(REGISTRY)/tool:1.0`.
fn find_candidates(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let is_reference_character = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    let get_offset = move |token: &str| token.as_ptr().addr() - text.as_ptr().addr();
    let lines = text.lines().filter(|line| line.contains(':') && !line.trim_start().starts_with('#'));
    let tokens = lines
        .flat_map(move |line| line.split(move |c| !is_reference_character(c)))
        .filter(|token| token.trim_end_matches(':').contains(':'));
    tokens.map(move |token| (get_offset(token), token)).filter(move |(offset, token)| {
        !text[..*offset].ends_with(['$', '}', ')', '%']) && !text[offset + token.len()..].starts_with(['$', '{', '%'])
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn finder_distinguishes_image_references_from_similar_strings() {
        let finder = ImageFinder::new(["vendor/agent:1"].into_iter(), ["not/this:1.0"].into_iter());
        let digest = format!("tool@sha256:{}", "0".repeat(64));
        for (arguments, expected) in [
            (&["--helper=vendor/agent:1,vendor/helper:stable"][..], &["vendor/agent:1", "vendor/helper:stable"][..]),
            (&["--pause-image", "pause:3"], &["pause:3"]),
            (&["run other/tool:v2 example.com/team/tool:main"], &["other/tool:v2", "example.com/team/tool:main"]),
            (&["{\"image\": \"localhost:5000/tool:1\"}\n# image: old/tool:1.0"], &["localhost:5000/tool:1"]),
            (&[&digest], &[&digest]),
            (&["example.com/gpu:1", "example.com/a/key:NoSchedule", "vendor/service:8080", "not/this:1.0"], &[]),
            (&["http://example.com/a/b:1.0", "/var/run:ro", "10.0.0.1:53", "unix:///csi/csi.sock", "db:5432"], &[]),
            (&["--image=vendor/tool", "--image=$(REGISTRY)/tool:1.0", "--image=vendor/tool:1.${MINOR}"], &[]),
        ] {
            assert_eq!(finder.find_images(&json!({"args": arguments})), expected);
        }
    }
}
