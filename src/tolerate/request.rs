//! Builds the request from the `--toleration` arguments.

use std::str::FromStr;

use crate::{
    error::{InputError, reject},
    targets::request::{NamedRemoval, Removal, TolerationRequest},
    toleration::{Alias, Toleration, expand_aliases},
};

/// `T` to add a toleration, or `T-` to remove it.
#[derive(Debug, Clone)]
pub struct TolerationArgument {
    toleration: Toleration,
    is_removal: bool,
}

impl FromStr for TolerationArgument {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        Ok(Self { toleration: text.strip_suffix('-').unwrap_or(text).parse()?, is_removal: text.ends_with('-') })
    }
}

/// `is_untrack_only` is `--forget`, and `deployer_names` are the values of `--left-by`.
pub fn build_toleration_request(
    arguments: &[TolerationArgument],
    aliases: &[Alias],
    is_untrack_only: bool,
    deployer_names: &[String],
) -> Result<TolerationRequest, InputError> {
    let collect_tolerations = |is_removal| {
        let selected = arguments.iter().filter(|argument| argument.is_removal == is_removal);
        expand_aliases(selected.map(|argument| argument.toleration.clone()), aliases)
    };
    let requested = collect_tolerations(false);
    let removed = collect_tolerations(true);
    if let Some(toleration) = requested.iter().find(|entry| removed.contains(entry)) {
        reject!("{toleration} is both added and removed");
    }
    if removed.is_empty() && (is_untrack_only || !deployer_names.is_empty()) {
        reject!("--forget and --left-by require a --toleration with a trailing -");
    }
    if let Some(name) = deployer_names.iter().find(|name| !name.contains('/')) {
        reject!("--left-by {name}: expected a deployer as NAMESPACE/NAME");
    }
    let removal = NamedRemoval { entries: removed, is_untrack_only, deployer_names: deployer_names.to_vec() };
    Ok(TolerationRequest { deployer: None, requested, removal: Removal::Named(removal) })
}
