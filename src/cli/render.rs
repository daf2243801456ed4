//! The `render` command.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde_json::json;

use super::{CommandResult, write_stdout};
use crate::{
    error::InputError,
    flags::{GlobalFlags, RenderFlags, files::load_renderer},
    manifest::files::read_file,
    object::{Json, yaml::to_yaml_documents},
    render::{RenderOutput, Renderer},
    settings::{
        config_kind::ConfigKind, deployer::Deployer, files::read_settings, saved_config::SavedConfig,
        subscription::SubscriptionConfig,
    },
    toleration::Toleration,
};

#[derive(Debug, Args)]
pub struct RenderCommandFlags {
    #[command(flatten)]
    render: RenderFlags,
    /// A packaged bundle, whose sidecar's manifests, flags and env are used
    #[cfg(feature = "package")]
    #[arg(long = "bundle", value_name = "DIR", conflicts_with_all = ["RenderFlags", "deployer"])]
    bundle: Option<PathBuf>,
    /// A YAML or JSON file that contains the config resource and, optionally, the settings Secret
    #[arg(long = "config", value_name = "FILE")]
    config: Option<PathBuf>,
    /// A YAML or JSON file that contains the deployer's Deployment
    #[arg(long = "deployer", value_name = "FILE")]
    deployer: Option<PathBuf>,
    /// A YAML or JSON file that contains the Subscription
    #[arg(long = "subscription", value_name = "FILE")]
    subscription: Option<PathBuf>,
    /// A toleration to inherit, appended to the Subscription's tolerations (repeatable)
    #[arg(long = "toleration", value_name = "T")]
    toleration: Vec<Toleration>,
    /// The output format: YAML documents, or one JSON List
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "yaml")]
    output: RenderOutputFormat,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum RenderOutputFormat {
    #[value(name = "yaml")]
    Yaml,
    #[value(name = "json")]
    Json,
}

impl RenderCommandFlags {
    fn read_config(&self, config_kind: Option<&ConfigKind>, renderer: &Renderer) -> Result<SavedConfig, InputError> {
        match &self.config {
            Some(path) => SavedConfig::from_file(read_file(path)?, config_kind, &renderer.chart_settings),
            None => Ok(SavedConfig::default()),
        }
    }

    fn read_settings(
        &self,
        global: &GlobalFlags,
        config: &SavedConfig,
    ) -> Result<(Deployer, SubscriptionConfig), InputError> {
        let namespace = global.namespace.as_deref().or(config.namespace.as_deref());
        read_settings(self.deployer.as_deref(), self.subscription.as_deref(), &self.toleration, namespace)
    }

    fn render_objects(&self, global: &GlobalFlags) -> Result<RenderOutput, InputError> {
        #[cfg(feature = "package")]
        if let Some(directory) = &self.bundle {
            let preview = crate::package::preview::BundlePreview::from_directory(directory)?;
            if self.config.is_some() && preview.config_kind.is_none() {
                return Err(InputError::new(
                    "--config: the bundle has no config resource; package it with --config-kind",
                ));
            }
            let config = self.read_config(preview.config_kind.as_ref(), &preview.renderer)?;
            let (Deployer { namespace, .. }, subscription) = self.read_settings(global, &config)?;
            let (renderer, deployer) = preview.into_installation(&namespace);
            return renderer.render_with_saved_config(&deployer, subscription, &config);
        }
        let renderer = load_renderer(&self.render)?;
        let config = self.read_config(None, &renderer)?;
        let (deployer, subscription) = self.read_settings(global, &config)?;
        renderer.render_with_saved_config(&deployer, subscription, &config)
    }
}

pub fn run_render(flags: &RenderCommandFlags, global: &GlobalFlags) -> CommandResult {
    let rendering = flags.render_objects(global)?;
    for warning in &rendering.warnings {
        tracing::warn!("{warning}");
    }
    write_stdout(match flags.output {
        RenderOutputFormat::Yaml => to_yaml_documents(&rendering.objects)?,
        RenderOutputFormat::Json => {
            let mut list = json!({"apiVersion": "v1", "kind": "List"});
            list.set_path(&["items"], rendering.objects);
            serde_json::to_string_pretty(&list).map_err(InputError::new)? + "\n"
        }
    })?;
    Ok(true)
}
