//! Builds the definitions of the settings from the flags, the previous release and the chart.

use std::str::FromStr;

use clap::Args;
use serde_json::Value;

use super::{chart_source::ChartSource, samples};
use crate::{
    error::{ErrorLocation, InputError, reject},
    object::Json,
    values::{
        definition::{Case, SettingDefinition, ValuePath, ValueType},
        restriction::Restriction,
        slot::is_empty,
    },
};

const MAX_DESCRIPTION_LENGTH: usize = 400;

/// `PATH` or `PATH=TEXT`.
#[derive(Debug, Clone)]
pub struct SettingArgument {
    pub path: ValuePath,
    pub text: Option<String>,
}

impl FromStr for SettingArgument {
    type Err = InputError;

    fn from_str(argument: &str) -> Result<Self, InputError> {
        let (path, text) = argument.split_once('=').map_or((argument, None), |(path, text)| (path, Some(text)));
        Ok(Self { path: path.parse()?, text: text.map(str::to_owned) })
    }
}

/// What the vendor has specified for one setting, in this release or a previous one.
#[derive(Debug, Clone, Default)]
pub struct SettingRequest {
    pub path: ValuePath,
    is_required: bool,
    choices: Vec<String>,
    examples: Vec<String>,
    /// The type in the previous release.
    previous_type: Option<ValueType>,
}

impl SettingRequest {
    fn from_definition(definition: &SettingDefinition) -> Self {
        let format_values = |values: &[Value]| {
            values.iter().map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned)).collect()
        };
        Self {
            path: definition.path.clone(),
            is_required: definition.is_required,
            choices: format_values(&definition.choices),
            examples: format_values(&definition.examples),
            previous_type: Some(definition.value_type),
        }
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Chart values that customers can set (each repeatable)")]
#[group(requires = "chart")]
pub struct SettingFlags {
    /// Expose this chart value in the config resource; with choices, only those values are valid
    #[arg(long = "setting", value_name = "PATH[=CHOICE,...]")]
    optional: Vec<SettingArgument>,
    /// Like --setting, but nothing is applied until the customer sets the value
    #[arg(long = "required-setting", value_name = "PATH[=CHOICE,...]")]
    required: Vec<SettingArgument>,
    /// A valid value of a setting that the chart validates or has no default for; JSON unless it is a string
    #[arg(long = "setting-example", value_name = "PATH=VALUE")]
    examples: Vec<SettingArgument>,
    /// Do not carry this setting forward from --previous
    #[arg(long = "drop", value_name = "PATH")]
    dropped: Vec<ValuePath>,
}

/// Returns the requests in path order. A flag adds choices to those of `previous`, and replaces its examples.
pub fn merge_requests(flags: &SettingFlags, previous: &[SettingDefinition]) -> Result<Vec<SettingRequest>, InputError> {
    if let Some(path) = flags.dropped.iter().find(|path| !previous.iter().any(|definition| definition.path == **path)) {
        reject!("--drop {path}: the previous release has no such setting");
    }
    let retained = previous.iter().filter(|definition| !flags.dropped.contains(&definition.path));
    let mut requests: Vec<SettingRequest> = retained.map(SettingRequest::from_definition).collect();
    for (arguments, is_required) in [(&flags.optional, false), (&flags.required, true)] {
        for SettingArgument { path, text } in arguments {
            if !requests.iter().any(|request| request.path == *path) {
                requests.push(SettingRequest { path: path.clone(), ..SettingRequest::default() });
            }
            for request in requests.iter_mut().filter(|request| request.path == *path) {
                request.is_required = is_required;
                request
                    .choices
                    .extend(text.iter().flat_map(|list| list.split(',')).map(|choice| choice.trim().to_owned()));
            }
        }
    }
    for SettingArgument { path, text } in &flags.examples {
        if text.is_none() || !requests.iter().any(|request| request.path == *path) {
            reject!(
                "--setting-example {path}: expected PATH=VALUE, with the PATH of a --setting or --required-setting"
            );
        }
    }
    for request in &mut requests {
        let examples = flags.examples.iter().filter(|example| example.path == request.path);
        let texts: Vec<String> = examples.filter_map(|example| example.text.clone()).collect();
        if !texts.is_empty() {
            request.examples = texts;
        }
    }
    requests.sort_by(|left, right| left.path.cmp(&right.path));
    if let Some([outer, inner]) = requests.array_windows().find(|[outer, inner]| outer.path.contains(&inner.path)) {
        reject!("--setting {}: it is inside the setting {}; expose only one of them", inner.path, outer.path);
    }
    Ok(requests)
}

/// `chart_values` are the chart's effective values.
pub fn build_definition(
    request: &SettingRequest,
    source: &ChartSource,
    chart_values: &Value,
) -> Result<SettingDefinition, InputError> {
    let schema = source.find_schema(&request.path);
    let chart_value = chart_values.get_path(&request.path.to_keys());
    let value_type = infer_type(request, chart_value, &schema);
    let parse_values = |texts: &[String]| {
        let mut values = Vec::new();
        for text in texts {
            let Some(value) = value_type.parse_value(text) else {
                reject!("{text:?} is not a JSON {}", value_type.as_str())
            };
            if !values.contains(&value) {
                values.push(value);
            }
        }
        Ok::<_, InputError>(values)
    };
    let mut choices = parse_values(&request.choices).with_location("a choice")?;
    if choices.is_empty() {
        choices.extend(schema["enum"].as_items().iter().filter(|value| value_type.matches_value(value)).cloned());
    }
    let default_value = if request.is_required { Value::Null } else { chart_value.clone() };
    let mut cases: Vec<Case> = match value_type {
        ValueType::Boolean if choices.is_empty() => vec![Case::Equal(false.into()), Case::Equal(true.into())],
        _ if choices.is_empty() => vec![Case::Other],
        _ => choices.iter().cloned().map(Case::Equal).collect(),
    };
    if !request.is_required && !cases.contains(&Case::Other) {
        cases.retain(|case| *case != Case::Equal(default_value.clone()));
        cases.insert(0, Case::Equal(default_value.clone()));
    }
    if !choices.is_empty()
        && value_type.matches_value(&default_value)
        && default_value != ""
        && !choices.contains(&default_value)
    {
        choices.insert(0, default_value.clone());
    }
    let description = schema["description"].as_str().map(str::to_owned).or_else(|| source.find_comment(&request.path));
    Ok(SettingDefinition {
        path: request.path.clone(),
        value_type,
        description: description.unwrap_or_default().chars().take(MAX_DESCRIPTION_LENGTH).collect(),
        default_value,
        choices,
        examples: parse_values(&request.examples).with_location("--setting-example")?,
        is_required: request.is_required,
        is_secret: false,
        cases,
        restrictions: convert_schema_limits(&schema),
    })
}

/// Returns the first type that fits every choice and example. A default such as `""` or `1` does not prove the type.
fn infer_type(request: &SettingRequest, chart_value: &Value, schema: &Value) -> ValueType {
    let texts = || request.choices.iter().chain(&request.examples);
    let text_type = texts().find_map(|text| ValueType::from_value(&serde_json::from_str(text).ok()?));
    let mut schema_types = schema["type"].as_items().iter().chain([&schema["type"]]);
    let schema_type = schema_types.find_map(|name| serde_json::from_value(name.clone()).ok());
    let chart_type = ValueType::from_value(chart_value);
    let candidates = [
        request.previous_type.filter(|previous| chart_type.is_none() || previous.matches_value(chart_value)),
        text_type
            .filter(|value_type| is_empty(chart_value) && matches!(value_type, ValueType::Object | ValueType::Array)),
        schema_type.filter(|value_type| *value_type == ValueType::Number && chart_value.is_number()),
        chart_type,
        schema_type,
        text_type,
        samples::find_conventional_type(&request.path),
    ];
    let fits_texts = |value_type: &ValueType| texts().all(|text| value_type.parse_value(text).is_some());
    candidates.into_iter().flatten().find(fits_texts).unwrap_or(ValueType::String)
}

fn convert_schema_limits(schema: &Value) -> Vec<Restriction> {
    let get_length = |keyword: &str| schema[keyword].as_u64().and_then(|length| usize::try_from(length).ok());
    let restrictions = [
        schema["pattern"].as_str().map(|pattern| Restriction::Pattern(pattern.to_owned())),
        schema["minimum"].as_f64().map(Restriction::Minimum),
        schema["maximum"].as_f64().map(Restriction::Maximum),
        get_length("minLength").map(Restriction::MinLength),
        get_length("maxLength").map(Restriction::MaxLength),
    ];
    restrictions.into_iter().flatten().collect()
}
