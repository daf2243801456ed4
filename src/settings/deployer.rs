//! The deployer: the relevant fields of the Deployment in which the sidecar runs.

use serde_json::Value;

use super::{
    api_types::{BundleProperties, BundleProperty, DeploymentMetadata, PodSpec, deserialize_or_default},
    arguments::SidecarArguments,
    env::ContainerEnv,
    identity::{format_record_name, parse_csv_package, trim_from_first_version, trim_trailing_version},
};
use crate::{
    error::{ErrorLocation, InputError},
    object::{Json, compute_short_digest, keys, pod},
    toleration::Toleration,
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Deployer {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub created_at: String,
    pub generation: i64,
    pub is_deleting: bool,
    /// The CSV that owns the Deployment, under OLM v0.
    pub csv: Option<String>,
    pub package: Option<String>,
    /// The ClusterExtension that owns the Deployment, under OLM v1.
    pub cluster_extension: Option<String>,
    pub service_account: Option<String>,
    /// A digest of the Deployment's pod template.
    pub template_digest: String,
    pub tolerations: Vec<Toleration>,
    /// The env of each container, with the sidecar container first.
    pub containers: Vec<ContainerEnv>,
    /// The arguments of the container named [`keys::PROGRAM_NAME`].
    pub sidecar_arguments: SidecarArguments,
}

impl Deployer {
    pub fn from_deployment(deployment: &Value) -> Result<Self, InputError> {
        let template = pod::get_template(deployment);
        let sidecar = template["spec"]["containers"].find_named_item(keys::PROGRAM_NAME);
        let metadata: DeploymentMetadata = deserialize_or_default(&deployment["metadata"]).with_location("metadata")?;
        let pod_spec: PodSpec =
            deserialize_or_default(&template["spec"]).with_location("spec.template.spec.containers")?;
        Ok(Self {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            created_at: metadata.creation_timestamp.unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            is_deleting: metadata.deletion_timestamp.is_some(),
            csv: deployment.get_label(keys::OLM_OWNER_LABEL).map(str::to_owned),
            package: parse_package_name(template),
            cluster_extension: deployment.get_label(keys::OLM_V1_OWNER_LABEL).map(str::to_owned),
            service_account: pod::get_service_account(&template["spec"]).map(str::to_owned),
            template_digest: compute_short_digest(template.to_string()),
            tolerations: Toleration::parse_list(&template["spec"]["tolerations"])
                .with_location("spec.template.spec.tolerations")?,
            sidecar_arguments: SidecarArguments::from_container(sidecar.unwrap_or(&Value::Null))?,
            containers: ContainerEnv::from_containers(pod_spec.containers.unwrap_or_default()),
        })
    }

    /// Iterates over the env entries of all containers.
    pub fn iter_env(&self) -> impl Iterator<Item = &Value> {
        self.containers.iter().flat_map(|container| &container.entries)
    }

    pub fn find_env_entry(&self, name: &str) -> Option<&Value> {
        self.iter_env().find(|entry| entry["name"] == name)
    }

    /// Returns the ServiceAccount that OLM may have created for the deployer. OLM never creates or deletes `default`.
    pub fn get_olm_service_account(&self) -> Option<&str> {
        if self.csv.is_none() && self.cluster_extension.is_none() {
            return None;
        }
        self.service_account.as_deref().filter(|name| *name != "default")
    }

    /// Returns an identifier that this deployer shares with its successors, even if their Deployment names differ.
    pub fn get_lineage(&self) -> String {
        format!("{}/{}", self.namespace, self.get_installation_name())
    }

    /// The lineage that formats 1 and 2 stored for this deployer.
    pub fn get_previous_lineage(&self) -> String {
        format!("{}/{}", self.namespace, self.get_previous_installation_name())
    }

    /// Returns the record's current and previous names, given the values of `--record` and `--previous-record`.
    pub fn resolve_record_names(
        &self,
        record: Option<&str>,
        previous_record: Option<&str>,
    ) -> (String, Option<String>) {
        let name = record.map_or_else(|| format_record_name(&self.get_installation_name()), str::to_owned);
        let default_previous = record.is_none().then(|| format_record_name(self.get_previous_installation_name()));
        let previous_name =
            previous_record.map(str::to_owned).or(default_previous).filter(|previous| *previous != name);
        (name, previous_name)
    }

    fn get_installation_name(&self) -> String {
        if let Some(package) = self.package.as_deref().or(self.csv.as_deref().map(parse_csv_package)) {
            return package.to_owned();
        }
        let name = trim_trailing_version(&self.name);
        match &self.cluster_extension {
            // OLM v1 sets no package name on the Deployment, but a ClusterExtension installs exactly one package.
            // The Deployment name is included because no other field distinguishes two deployers of one bundle.
            Some(extension) if !name.starts_with(extension) => format!("{extension}-{name}"),
            _ => name.to_owned(),
        }
    }

    fn get_previous_installation_name(&self) -> &str {
        let csv_prefix = self.csv.as_deref().and_then(|csv| csv.split('.').next());
        trim_from_first_version(self.package.as_deref().or(csv_prefix).unwrap_or(&self.name))
    }
}

/// OLM copies the bundle's properties from the CSV to the pod template.
fn parse_package_name(template: &Value) -> Option<String> {
    let annotation = template.get_annotation("operatorframework.io/properties")?;
    let BundleProperties { properties } = serde_json::from_str(annotation).ok()?;
    properties.into_iter().find_map(|property| match property {
        BundleProperty::Package { value } => Some(value.package_name),
        BundleProperty::Other => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lineage_ignores_version_suffix_but_not_instance_number() {
        let get_lineage =
            |name: &str| Deployer { namespace: "ns".into(), name: name.into(), ..Deployer::default() }.get_lineage();
        for name in ["agent-deployer", "agent-deployer-25.7.0", "agent-deployer-v2", "agent-deployer-1.0.0-rc1"] {
            assert_eq!(get_lineage(name), "ns/agent-deployer");
        }
        assert_eq!(get_lineage("agent-2"), "ns/agent-2");
    }
}
