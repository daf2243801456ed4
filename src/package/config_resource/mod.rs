//! The config resource of a packaged operator: its kind, its CRD, and its entries in the CSV.
//!
//! `schema` generates the CRD, `compatibility` keeps its schema upgradable, `descriptors` edits the CSV, and
//! `rules` has the `check` rules.

mod compatibility;
mod descriptors;
mod kind;
pub mod rules;
mod schema;
#[cfg(test)]
mod tests;

pub use self::kind::set_config_kind;
use self::schema::{ConfigurableFields, get_schema, get_schema_mut};
use super::{builder::BundleBuilder, crds};
use crate::error::{ErrorLocation, InputError, reject};

/// Writes the CRD and the CSV entries for the sidecar's `--config-kind`. Requires the sidecar in `builder.output`.
pub fn add_config_resource(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let sidecar = builder.to_packaged_sidecar()?;
    let Some(config_kind) = sidecar.flags.apply.config_kind.clone() else {
        if !builder.chart_settings.definitions.is_empty() {
            reject!("customers set the values of --setting in a config resource; pass --config-kind KIND.GROUP");
        }
        return Ok(());
    };
    let contents = sidecar.render_contents()?;
    let fields = ConfigurableFields::new(&contents.objects, &contents.renderer.chart_settings);
    let package_name = builder.get_package_name();
    let crd_name = config_kind.format_crd_name();

    let mut crd = schema::build_crd(&config_kind, &package_name, &fields);
    let earlier_bundles =
        [("--bundle", Some(&builder.output)), ("--previous", builder.options.previous_bundle.as_ref())];
    for (flag, bundle) in earlier_bundles {
        if let Some(earlier_crd) = bundle.and_then(|bundle| crds::find_crd(bundle, &crd_name))
            && let Some(schema) = get_schema_mut(&mut crd)
        {
            let warnings = compatibility::merge_earlier_schema(schema, get_schema(earlier_crd))
                .with_location(format!("the CRD {crd_name} of {flag}"))?;
            for warning in warnings {
                if !builder.notes.contains(&warning) {
                    builder.notes.push(warning);
                }
            }
        }
    }
    builder.output.upsert_object(crd)?;
    descriptors::set_owned_entry(&mut builder.csv, &config_kind, &package_name, &fields);
    descriptors::set_example(&mut builder.csv, &config_kind, fields.chart_settings)?;
    builder.notes.push(format!("added the config resource {config_kind}"));
    builder.assemble_csv()
}
