//! The object that `status --save` writes beside the cluster's objects, with what no such object shows.

use serde::{Deserialize, Serialize};

use crate::{
    cluster::watch::ListScope,
    object::{keys, kinds::Resource},
    status::fix::{helm_values::ReleaseValues, inputs::Lookup},
};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Capture {
    /// In seconds since the Unix epoch.
    #[serde(rename = "time")]
    pub time: i64,
    /// The namespace that `status` reported on. `None` for all namespaces.
    #[serde(rename = "namespace")]
    pub namespace: Option<String>,
    #[serde(rename = "servesPolicies")]
    pub serves_policies: Option<bool>,
    /// The kind and namespace of each list that was read completely, and may be empty.
    #[serde(rename = "lists")]
    pub lists: Vec<(String, Option<String>)>,
    /// The `NAMESPACE/NAME` of each deployer that does not exist.
    #[serde(rename = "deletedDeployers")]
    pub deleted_deployers: Vec<String>,
    /// The namespace, name and toleration keys of each Helm release.
    #[serde(rename = "helmReleases")]
    pub releases: Vec<(String, String, Lookup<ReleaseValues>)>,
}

impl Capture {
    pub fn get_resource() -> Resource {
        let api_version = format!("{}/v1", keys::PROGRAM_NAME);
        Resource {
            api_version,
            kind: "StatusCapture".to_owned(),
            plural: "statuscaptures".to_owned(),
            is_namespaced: false,
        }
    }

    pub fn has_list(&self, scope: &ListScope) -> bool {
        self.lists.iter().any(|(kind, namespace)| {
            *kind == scope.resource.kind && (namespace.is_none() || *namespace == scope.namespace)
        })
    }
}
