//! Property tests of toleration merging, variable substitution, YAML serialization and target edits.

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use toleration_propagator::{
    manifest,
    manifest::SourceFile,
    object::yaml::to_yaml,
    render::{
        Renderer,
        variables::{DeclaredVariables, VariableDeclaration},
    },
    settings::{InheritedSettings, TolerationRules, deployer::Deployer, subscription::SubscriptionConfig},
    targets::{
        ObjectSelection, Target,
        edit::{EditInput, compute_edit},
        location::ListSelector,
        request::{Removal, TolerationRequest},
    },
    toleration::{Toleration, merge_tolerations},
};

use crate::test_directory::*;

fn generate_toleration() -> impl Strategy<Value = Toleration> {
    let generate_field = |choices: &'static [&'static str]| proptest::option::of(select(choices));
    let fields = (
        select(&["a", "b", "c"][..]),
        generate_field(&["Equal", "Exists", "Gt", ""]),
        generate_field(&["", "1"]),
        generate_field(&["", "NoExecute"]),
        proptest::option::of(0..3),
    );
    fields.prop_map(|(key, operator, value, effect, seconds)| {
        let mut entry = json!({});
        json_patch::merge(
            &mut entry,
            &json!({"key": key, "operator": operator, "value": value, "effect": effect, "tolerationSeconds": seconds}),
        );
        serde_json::from_value(entry).unwrap()
    })
}

fn generate_tolerations() -> impl Strategy<Value = Vec<Toleration>> {
    vec(generate_toleration(), 0..8)
}

/// Renders `spec` with the string variable `V` set to `value`. Returns `None` if rendering fails.
fn render_spec_with_variable(spec: &Value, value: &str) -> Option<Value> {
    let object = json!({"apiVersion": "x/v1", "kind": "X", "metadata": {"name": "x"}, "spec": spec});
    let renderer = Renderer {
        manifests: manifest::compact::load_manifests(&[SourceFile {
            name: "m".into(),
            bytes: object.to_string().into_bytes(),
        }])
        .unwrap(),
        declared_variables: DeclaredVariables::new(
            &[VariableDeclaration { name: "V".into(), value: Some(value.into()) }],
            &[],
        )
        .unwrap(),
        ..Renderer::default()
    };
    Some(renderer.render_manifests(&Deployer::default(), &InheritedSettings::default()).ok()?.objects[0]["spec"].take())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn merge_is_idempotent(declared in generate_tolerations(), inherited in generate_tolerations()) {
        let merged = merge_tolerations([declared, inherited.clone()].concat());
        prop_assert_eq!(&merge_tolerations([merged.clone(), inherited].concat()), &merged);
        prop_assert_eq!(Toleration::to_list(&merge_tolerations(merged.clone())), Toleration::to_list(&merged));
    }

    #[test]
    fn merge_preserves_first_occurrence_order_and_retains_the_last_duplicate(tolerations in generate_tolerations()) {
        let merged = merge_tolerations(tolerations.clone());
        let first_indices: Vec<_> = merged.iter().map(|entry| tolerations.iter().position(|other| other.matches_ignoring_seconds(entry))).collect();
        prop_assert!(first_indices.windows(2).all(|pair| pair[0] < pair[1]));
        for entry in &tolerations {
            prop_assert!(merged.contains(tolerations.iter().rfind(|later| later.matches_ignoring_seconds(entry)).unwrap()));
        }
    }

    #[test]
    fn inherited_tolerations_are_equal_before_and_after_olm_applies_the_subscription_config(csv_tolerations in generate_tolerations(), subscription_tolerations in generate_tolerations()) {
        let rules = TolerationRules { aliases: vec!["a=b".parse().unwrap()], ignored: Vec::new() };
        let compute_inherited = |deployment_tolerations: Vec<Toleration>| {
            let config = SubscriptionConfig::new(&json!({"tolerations": subscription_tolerations})).unwrap();
            let deployer = Deployer { tolerations: deployment_tolerations, ..Deployer::default() };
            Toleration::to_list(&InheritedSettings::new(&deployer, Some(config), &rules).tolerations).to_string()
        };
        prop_assert_eq!(compute_inherited(csv_tolerations.clone()), compute_inherited([csv_tolerations, subscription_tolerations.clone()].concat()));
    }

    #[test]
    fn variable_substitution_preserves_object_structure(value in "[\\PC\n\"':#{}$\\[\\]-]{0,20}") {
        prop_assert_eq!(render_spec_with_variable(&json!({"a": ["$V", 1]}), &value), Some(json!({"a": [value, 1]})));
        let expected = Some(json!({"a": format!("<{value}>")}));
        prop_assert_eq!(render_spec_with_variable(&json!({"a": "<${V}>"}), &value), expected);
    }

    #[test]
    fn text_without_declared_variables_is_unchanged(text in "[$${}()aUW_1 é\n]{0,24}") {
        let script = json!(format!("run {text}"));
        prop_assert_eq!(render_spec_with_variable(&script, "x"), Some(script));
    }

    #[test]
    fn yaml_serialization_round_trips(strings in vec("[ \n\t\"'#:\\-a0.~é|>\\\\]{0,12}|\\PC{0,8}|[a ]{100,200}", 0..6)) {
        let value = json!({"list": strings, "nested": [{"deep": strings}]});
        prop_assert_eq!(parse_yaml(&to_yaml(&value).unwrap()), value);
    }

    #[test]
    fn target_edit_is_insert_only_idempotent_and_reversible(original in generate_tolerations(), initial in generate_tolerations(), requested in generate_tolerations(), is_yaml_string in any::<bool>()) {
        let list = Toleration::to_list(&original);
        let object = json!({"apiVersion": "x/v1", "kind": "X", "metadata": {"annotations": {}},
            "spec": if is_yaml_string { to_yaml(&list).unwrap().into() } else { list }});
        let initial = merge_tolerations(initial);
        let targets = [Target { api_version: "x/v1".into(), kind: "X".into(), namespace: None, selection: ObjectSelection::All,
            location: ListSelector::Field("spec".parse().unwrap()), start_with: Some(initial.clone()) }];
        let apply_request = |object: &Value, requested| {
            let request = TolerationRequest { deployer: None, requested, removal: Removal::Unrequested };
            compute_edit(EditInput { object, targets: &targets, policies: &[] }, &request, &[]).updated_object
        };
        let read_tolerations = |object: &Value| targets[0].location.resolve_lists(object).unwrap()[0].read_tolerations(object).unwrap();

        let extended = apply_request(&object, merge_tolerations(requested.clone())).unwrap_or(object);
        let list = read_tolerations(&extended);
        let mut remaining = list.iter();
        prop_assert!(original.iter().all(|entry| remaining.any(|existing| existing == entry)));
        if original.is_empty() && !requested.is_empty() {
            // An initial entry that is also requested can move before an entry with `tolerationSeconds`.
            let mut remaining = list.iter();
            let mut unrequested = initial.iter().filter(|entry| !requested.iter().any(|other| other.matches_ignoring_seconds(entry)));
            prop_assert!(unrequested.all(|entry| remaining.any(|existing| existing == entry)));
            prop_assert!(initial.iter().all(|entry| list.contains(entry)));
        }
        prop_assert!(requested.iter().all(|entry| list.iter().any(|existing| existing.covers_toleration(entry))));
        prop_assert_eq!(apply_request(&extended, merge_tolerations(requested)), None);
        prop_assert_eq!(read_tolerations(&apply_request(&extended, Vec::new()).unwrap_or(extended)), original);
    }
}
