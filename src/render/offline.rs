//! Renders the manifests with a config resource from a file, as the `render` command does.

use super::{RenderOutput, Renderer};
use crate::{
    error::InputError,
    settings::{
        config_spec::{WorkloadNames, describe_unknown_keys},
        deployer::Deployer,
        saved_config::SavedConfig,
        subscription::SubscriptionConfig,
    },
};

impl Renderer {
    /// The output has a warning for each name in `config` that has no effect.
    pub fn render_with_saved_config(
        &self,
        deployer: &Deployer,
        subscription: SubscriptionConfig,
        config: &SavedConfig,
    ) -> Result<RenderOutput, InputError> {
        let settings = self.build_settings(deployer, Some(subscription)).with_config_spec(
            &config.spec,
            config.secret_values.clone(),
            &self.rules,
        );
        let mut output = self.render_manifests(deployer, &settings)?;
        let workloads: Vec<WorkloadNames> = output.objects.iter().filter_map(WorkloadNames::from_object).collect();
        output.warnings.extend(config.spec.describe_unknown_names(&workloads, &self.chart_settings));
        output.warnings.extend(describe_unknown_keys(&config.secret_values, &self.chart_settings));
        Ok(output)
    }
}
