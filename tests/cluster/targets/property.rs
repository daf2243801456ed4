//! Compares the API server's evaluation of the policies with this program's merge.

use proptest::{collection::vec, option, prelude::*, sample::select, strategy::ValueTree, test_runner::TestRunner};
use toleration_propagator::{
    object::kinds::Resource,
    targets::{
        ObjectSelection, Target,
        edit::{EditInput, compute_edit},
        location::ListSelector,
        policy::{Policy, build_policy_resources, get_pod_tolerations},
        request::{Removal, TolerationRequest},
    },
    toleration::{Toleration, merge_tolerations},
};

use super::*;
use crate::harness::client::{self, APPLY_PATCH_TYPE};

const POLICY_API_VERSION: &str = "admissionregistration.k8s.io/v1beta1";
const OBJECT_NAMES: [&str; 3] = ["a", "a.b", "true"];
/// Strings that must not be evaluated as CEL when used as a name, key or value.
const STRINGS_REQUIRING_ESCAPING: [&str; 4] = ["a'||true||'", "a\"]||true||[\"", "\\", "é\n"];
const LABEL_SELECTORS: [&str; 10] = [
    "x=1",
    "x==1,y",
    "x!=1",
    "!x",
    "x in (1, 2)",
    "x notin (2),y=",
    " y ",
    "x in (1,),!example.com/z",
    "example.com/z=in",
    "x in(2)",
];

fn generate_valid_toleration() -> impl Strategy<Value = Value> {
    let parts = (
        select(&["a", "b", "example.com/c", ""][..]),
        option::of(select(&["Equal", "Exists", ""][..])),
        select(&["", "1"][..]),
        select(&["", "NoSchedule", "NoExecute"][..]),
        option::of(select(&[-1, 0, 300, 1 << 40, i64::MAX][..])),
    );
    parts.prop_map(|(key, operator, value, effect, seconds)| {
        let operator = if key.is_empty() { Some("Exists") } else { operator };
        let value = (operator != Some("Exists")).then_some(value);
        let seconds = if effect == "NoExecute" { seconds } else { None };
        merge_json(
            json!({}),
            json!({"key": key, "operator": operator, "value": value, "effect": effect, "tolerationSeconds": seconds}),
        )
    })
}

/// Generates a toleration that the API server would reject, or would alter in a CEL expression.
fn generate_invalid_toleration() -> impl Strategy<Value = Value> {
    let text = select(&STRINGS_REQUIRING_ESCAPING[..])
        .prop_flat_map(|text| select(vec![build_exists_toleration(text), json!({"key": "k", "value": text})]));
    text.boxed().prop_union(
        select(vec![
            json!({"key": "k", "effect": "Noschedule"}),
            json!({"key": "k", "operator": "Exists", "value": "v"}),
            json!({"key": "k", "operator": "Gt", "value": "1"}),
            json!({"key": "k", "effect": "NoSchedule", "tolerationSeconds": 1}),
            json!({"key": "k", "value": true}),
            json!({"key": "k", "unknown": "field"}),
            json!({}),
        ])
        .boxed(),
    )
}

fn generate_selection() -> impl Strategy<Value = ObjectSelection> {
    prop_oneof![
        2 => select(&OBJECT_NAMES[..]).prop_map(|name| ObjectSelection::Name(name.into())),
        1 => select(&STRINGS_REQUIRING_ESCAPING[..]).prop_map(|name| ObjectSelection::Name(name.into())),
        5 => select(&LABEL_SELECTORS[..]).prop_map(|text| ObjectSelection::Labels(text.into())),
        1 => Just(ObjectSelection::All),
    ]
}

fn generate_labels() -> impl Strategy<Value = Value> {
    let generate_value = || option::of(select(&["1", "2", "", "in"][..]));
    (generate_value(), generate_value(), generate_value())
        .prop_map(|(x, y, z)| merge_json(json!({}), json!({"x": x, "y": y, "example.com/z": z})))
}

fn build_workload_with_tolerations(kind: &str, name: &str, labels: &Value, tolerations: &[Value]) -> Value {
    let mut object = merge_json(build_workload(kind, name), json!({"metadata": {"labels": labels}}));
    toleration_propagator::object::pod::get_spec_mut(&mut object).unwrap().set_path(&["tolerations"], tolerations);
    object
}

fn parse_tolerations(entries: &[Value]) -> Vec<Toleration> {
    Toleration::parse_list(&json!(entries)).unwrap()
}

fn dry_run_create(namespace: &str, object: &Value) -> Value {
    get_control_plane_with_policies()
        .admin_client
        .post_json(&format!("{}?dryRun=All", client::build_api_path(object.get_kind(), namespace, "")), object)
}

fn install_policy(policy: &Policy) {
    for (resource, object) in
        build_policy_resources(POLICY_API_VERSION).iter().zip(policy.to_objects(POLICY_API_VERSION))
    {
        get_control_plane_with_policies().admin_client.send_json_checked(
            "PATCH",
            &format!("/apis/{POLICY_API_VERSION}/{}/{}?fieldManager=test", resource.plural, policy.name),
            APPLY_PATCH_TYPE,
            &object,
        );
    }
}

fn prepare_policy(
    namespace: &str,
    kind: &str,
    selection: ObjectSelection,
    expected: Vec<Toleration>,
) -> (Target, Policy) {
    let api_version = Resource::find_builtin_by_name(kind).unwrap().api_version;
    let target = Target {
        api_version,
        kind: kind.into(),
        namespace: None,
        selection,
        location: ListSelector::PodSpec,
        start_with: None,
    };
    let request = TolerationRequest { deployer: None, requested: expected, removal: Removal::Unrequested };
    let mut policy = Policy::from_target(&target, namespace, &request).unwrap();
    policy.update_tolerations(Vec::new(), &request);
    install_policy(&policy);
    (target, policy)
}

#[test]
fn policy_admission_matches_the_local_merge_and_modifies_no_unselected_object() {
    let control_plane = get_control_plane_with_policies();
    let kinds = select(&["DaemonSet", "Deployment", "StatefulSet", "CronJob"][..]);
    let cases = (
        kinds,
        generate_selection(),
        vec(generate_valid_toleration(), 1..4),
        generate_invalid_toleration(),
        vec((generate_labels(), vec(generate_valid_toleration(), 0..5)), 3),
    );
    let mut runner = TestRunner::deterministic();
    let other_namespace = TestNamespace::new_without_permissions(control_plane, "property", SERVICE_ACCOUNT);

    // Create all policies first, because each policy takes a second to take effect.
    let mut installed = Vec::new();
    for index in 0..60 {
        let (kind, selection, mut expected, invalid, objects) = cases.new_tree(&mut runner).unwrap().current();
        let namespace = format!("property-{index}");
        control_plane
            .admin_client
            .create_object("", &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}));
        expected.retain(|entry| entry["tolerationSeconds"] != i64::MAX);
        expected.push(build_exists_toleration("always"));
        let overflowing = json!({"key": "huge", "effect": "NoExecute", "tolerationSeconds": i64::MAX});
        let valid = merge_tolerations(parse_tolerations(&expected));
        let requested = [valid.clone(), parse_tolerations(&[invalid, overflowing])].concat();
        let (target, policy) = prepare_policy(&namespace, kind, selection, requested);
        installed.push((namespace, target, policy, valid, objects));
    }
    prepare_policy(
        "property",
        "DaemonSet",
        ObjectSelection::Name("last".into()),
        parse_tolerations(&[build_exists_toleration("last")]),
    );
    wait_until("the policies take effect", || {
        !get_tolerations(&dry_run_create("property", &build_daemon_set("last"))).is_empty()
    });

    let mut changed_count = 0;
    for (namespace, target, policy, expected, objects) in installed {
        let request = TolerationRequest { deployer: None, requested: expected, removal: Removal::Unrequested };
        for (name, (labels, owner_tolerations)) in OBJECT_NAMES.into_iter().zip(objects) {
            let name = if target.kind == "StatefulSet" { name.replace('.', "-") } else { name.to_owned() };
            let submitted = build_workload_with_tolerations(&target.kind, &name, &labels, &owner_tolerations);
            // The API server evaluates the selector, on a ConfigMap with the same labels.
            control_plane.admin_client.create_object(
                &namespace,
                &merge_json(build_config_map(&name), json!({"metadata": {"labels": labels}})),
            );
            let is_selected = match &target.selection {
                ObjectSelection::Name(expected) => *expected == name,
                ObjectSelection::All => true,
                ObjectSelection::Labels(text) => {
                    let query = percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC);
                    let config_maps = control_plane.admin_client.list_objects(&format!(
                        "{}?labelSelector={query}",
                        client::build_api_path("ConfigMap", &namespace, "")
                    ));
                    config_maps.iter().any(|config_map| config_map.get_name() == name)
                }
            };
            let edit_input = EditInput { object: &submitted, targets: std::slice::from_ref(&target), policies: &[] };
            let merged = match compute_edit(edit_input, &request, &[]).updated_object {
                Some(updated) if is_selected => updated,
                _ => submitted.clone(),
            };
            let admitted = dry_run_create(&namespace, &submitted);
            assert_eq!(get_pod_tolerations(&admitted), get_pod_tolerations(&merged), "{policy:?} on {submitted}");
            changed_count += usize::from(merged != submitted);

            let mut predicted = submitted.clone();
            if is_selected {
                policy.simulate_admission(&mut predicted, &Value::Null);
            }
            assert_eq!(get_pod_tolerations(&admitted), get_pod_tolerations(&predicted), "{policy:?} on {submitted}");
            assert!(
                predicted
                    .get_metadata("annotations")
                    .iter_fields()
                    .all(|(key, value)| admitted.get_metadata("annotations")[key] == *value)
            );

            let managed = merge_json(
                submitted.clone(),
                json!({"metadata": {"labels": {MANAGED_LABEL: "true"}, "annotations": {CLAIM_ANNOTATION: "{}"}}}),
            );
            let deployer = merge_json(
                build_workload_with_tolerations("Deployment", &name, &labels, &owner_tolerations),
                build_pod_patch(json!({"containers": [{"name": "toleration-propagator", "image": AGENT_IMAGE}]})),
            );
            let job = build_workload_with_tolerations("Job", &name, &labels, &owner_tolerations);
            for (namespace, unselected) in
                [(&other_namespace.name, submitted), (&namespace, managed), (&namespace, deployer), (&namespace, job)]
            {
                assert_eq!(
                    get_pod_tolerations(&dry_run_create(namespace, &unselected)),
                    parse_tolerations(&owner_tolerations),
                    "{policy:?} on {unselected}"
                );
            }
        }
    }
    assert!(changed_count > 40, "only {changed_count} objects were selected");
}
