//! The kinds that the cluster is known to serve.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{manifest::compact::CompactManifest, object::kinds::Resource};

#[derive(Debug, Default)]
pub struct KindCatalog {
    /// The CRDs in the manifests. Their kinds can be resolved before the cluster serves them.
    manifest_crds: Vec<Value>,
    discovered_resources: BTreeMap<String, Vec<Resource>>,
}

impl KindCatalog {
    pub fn new(manifests: &[CompactManifest]) -> Self {
        let crds = manifests.iter().filter(|manifest| manifest.id.is_crd()).map(|manifest| manifest.object.to_value());
        let strip_schema = |crd: Value| {
            let spec = &crd["spec"];
            json!({"apiVersion": crd["apiVersion"], "kind": crd["kind"],
                "spec": {"group": spec["group"], "names": spec["names"], "scope": spec["scope"]}})
        };
        Self { manifest_crds: crds.map(strip_schema).collect(), discovered_resources: BTreeMap::new() }
    }

    pub fn resolve_kind(&self, api_version: &str, kind: &str) -> Option<Resource> {
        Resource::find_builtin(api_version, kind).or_else(|| self.find_manifest_resource(api_version, kind)).or_else(
            || self.discovered_resources.get(api_version)?.iter().find(|resource| resource.kind == kind).cloned(),
        )
    }

    pub fn find_manifest_resource(&self, api_version: &str, kind: &str) -> Option<Resource> {
        self.manifest_crds.iter().find_map(|crd| Resource::from_crd(crd, api_version, kind))
    }

    /// Returns whether `resources` differs from the previous discovery result for `api_version`.
    pub fn update_resources(&mut self, api_version: &str, resources: Vec<Resource>) -> bool {
        let has_changed = self.discovered_resources.get(api_version) != Some(&resources);
        self.discovered_resources.insert(api_version.to_owned(), resources);
        has_changed
    }

    pub fn is_discovered(&self, api_version: &str) -> bool {
        self.discovered_resources.contains_key(api_version)
    }
}
