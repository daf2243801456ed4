//! The image lock file, which records the resolved digest of each tag so that a bundle can be rebuilt offline.

use std::collections::BTreeMap;

use serde_json::json;

use super::is_digest;
use crate::{
    error::{InputError, reject},
    manifest::SourceFile,
    object::{Json, yaml::to_yaml},
};

/// Maps each image reference, exactly as written in the input, to its digest.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ImageLock(pub BTreeMap<String, String>);

impl ImageLock {
    pub fn parse(file: &SourceFile) -> Result<Self, InputError> {
        let document = file.parse_single_document()?;
        let iter_entries = || document["images"].iter_fields();
        let is_lock_file = document["images"].is_object() && document.iter_fields().count() == 1;
        if !(document.is_null() || is_lock_file) {
            reject!("{}: not a lock file: expected a mapping named images as the only top-level key", file.name);
        }
        if let Some((image, _)) = iter_entries().find(|(_, digest)| !is_digest(digest.as_text())) {
            reject!("{}: invalid digest for {image}: expected sha256: followed by 64 hexadecimal digits", file.name);
        }
        Ok(Self(iter_entries().map(|(image, digest)| (image.clone(), digest.as_text().to_owned())).collect()))
    }

    pub fn to_yaml(&self) -> Result<String, InputError> {
        to_yaml(&json!({"images": self.0}))
    }
}
