//! Checks whether a pod fits a ResourceQuota after the pods that it replaces are deleted.

use serde_json::Value;

use crate::object::resources::{PodResourceSpec, parse_quantity};

/// Whether the pod fits the quota after `replaced_pods` are deleted. If `replaced_pods` is `None`, all current usage is
/// assumed to be released. `message` is the API server's rejection, which ends like
/// `requested: pods=1,cpu=1, used: pods=2,cpu=2, limited: pods=2,cpu=2`.
pub fn fits_quota(message: &str, replaced_pods: Option<&[&Value]>) -> bool {
    let parse_amounts = |label: &str| {
        let list = message.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()).unwrap_or_default();
        list.split(',').filter_map(|pair| pair.split_once('=')).map(|(name, amount)| (name, parse_quantity(amount)))
    };
    let get_amount = |label: &str, name: &str| parse_amounts(label).find(|(listed_name, _)| *listed_name == name)?.1;
    let is_within_limit = |name: &str| {
        let used = get_amount("used: ", name)?;
        let released = replaced_pods.map_or(used, |pods| pods.iter().map(|pod| compute_quota_usage(pod, name)).sum());
        // The tolerance covers floating-point rounding in sums of decimal fractions.
        Some(used - released + get_amount("requested: ", name)? <= get_amount("limited: ", name)? + 1e-6)
    };
    parse_amounts("limited: ").all(|(name, _)| is_within_limit(name) == Some(true))
}

fn compute_quota_usage(pod: &Value, quota_name: &str) -> f64 {
    let spec = PodResourceSpec::from_spec(&pod["spec"]);
    match quota_name.split_once('.') {
        _ if ["pods", "count/pods"].contains(&quota_name) => 1.0,
        Some(("limits", resource_name)) => spec.compute_limit(resource_name),
        Some(("requests", resource_name)) => spec.compute_request(resource_name),
        _ => spec.compute_request(quota_name),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pod_usage_counts_restartable_init_containers_pod_resources_and_overhead() {
        let build_container = |cpu: &str| json!({"resources": {"requests": {"cpu": cpu}}});
        let main = build_container("1");
        let init = build_container("4");
        let sidecar = json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": "2"}}});
        let limited = json!({"resources": {"limits": {"cpu": "3"}}});
        let overhead = json!({"cpu": "250m"});
        for (spec, quota_name, expected) in [
            (json!({"containers": [main, main]}), "cpu", 2.0),
            (json!({"containers": [main], "initContainers": [init, init]}), "cpu", 4.0),
            (json!({"containers": [main], "initContainers": [sidecar]}), "requests.cpu", 3.0),
            (json!({"containers": [main], "initContainers": [init, sidecar]}), "cpu", 4.0),
            (json!({"containers": [main], "initContainers": [sidecar, init]}), "cpu", 6.0),
            (json!({"containers": [main], "overhead": overhead}), "cpu", 1.25),
            (json!({"containers": [main], "overhead": overhead}), "limits.cpu", 0.0),
            (json!({"containers": [limited], "overhead": overhead}), "limits.cpu", 3.25),
            (json!({"containers": [main], "resources": {"requests": {"cpu": "8"}}, "overhead": overhead}), "cpu", 8.25),
            (json!({"containers": [main], "resources": {"requests": {"memory": "1Gi"}}}), "cpu", 1.0),
        ] {
            let usage = compute_quota_usage(&json!({"spec": spec}), quota_name);
            assert!((usage - expected).abs() < 1e-9, "{quota_name} of {spec}: {usage}");
        }
    }
}
