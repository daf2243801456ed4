# promtool test rules prometheus-rules.test.yaml
rule_files: [prometheus-rules.yaml]
evaluation_interval: 1m
tests:
- name: a stranded pod alerts, unless its node only passes through a condition
  interval: 1m
  input_series:
  - series: 'toleration_propagator_daemonset_nodes{namespace="storage", daemonset="csi", state="stranded"}'
    values: 0+0x4 3+0x20
  - series: 'toleration_propagator_daemonset_accepted_nodes{namespace="storage", daemonset="csi", state="stranded"}'
    values: 0+0x4 1+0x20
  - series: 'toleration_propagator_daemonset_nodes{namespace="storage", daemonset="restarting", state="stranded"}'
    values: 1+0x25
  - series: 'toleration_propagator_daemonset_accepted_nodes{namespace="storage", daemonset="restarting", state="stranded"}'
    values: 1+0x25
  alert_rule_test:
  - {alertname: DaemonSetPodsStranded, eval_time: 9m, exp_alerts: []}
  - alertname: DaemonSetPodsStranded
    eval_time: 11m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: storage, daemonset: csi, state: stranded}
      exp_annotations:
        summary: The next rollout of storage/csi will lose 2 of its pods to a taint.
- name: a time limit that keeps evicting alerts
  interval: 1m
  input_series:
  - series: 'toleration_propagator_daemonset_nodes{namespace="storage", daemonset="csi", state="evicted"}'
    values: 0 1+0x9
  - series: 'toleration_propagator_daemonset_accepted_nodes{namespace="storage", daemonset="csi", state="evicted"}'
    values: 0+0x10
  alert_rule_test:
  - {alertname: DaemonSetPodsEvicted, eval_time: 1m, exp_alerts: []}
  - alertname: DaemonSetPodsEvicted
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: storage, daemonset: csi, state: evicted}
      exp_annotations:
        summary: A taint evicts storage/csi from 1 of its nodes.
- name: a blocked node alerts only if it is not accepted
  interval: 1m
  input_series:
  - series: 'toleration_propagator_daemonset_nodes{namespace="storage", daemonset="csi", state="blocked"}'
    values: 3+0x10
  - series: 'toleration_propagator_daemonset_accepted_nodes{namespace="storage", daemonset="csi", state="blocked"}'
    values: 0+0x10
  - series: 'toleration_propagator_daemonset_nodes{namespace="storage", daemonset="workers-only", state="blocked"}'
    values: 3+0x10
  - series: 'toleration_propagator_daemonset_accepted_nodes{namespace="storage", daemonset="workers-only", state="blocked"}'
    values: 3+0x10
  alert_rule_test:
  - {alertname: DaemonSetBlocked, eval_time: 4m, exp_alerts: []}
  - alertname: DaemonSetBlocked
    eval_time: 6m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: storage, daemonset: csi, state: blocked}
      exp_annotations:
        summary: Taints keep storage/csi off 3 of its nodes.
- name: a pending node alerts, and a rollout does not
  interval: 1m
  input_series:
  - series: 'toleration_propagator_daemonset_nodes{namespace="storage", daemonset="csi", state="pending"}'
    values: 1+0x70
  - series: 'toleration_propagator_daemonset_accepted_nodes{namespace="storage", daemonset="csi", state="pending"}'
    values: 0+0x70
  - series: 'toleration_propagator_daemonset_nodes{namespace="storage", daemonset="rolling", state="pending"}'
    values: 40-1x40 0+0x29
  - series: 'toleration_propagator_daemonset_accepted_nodes{namespace="storage", daemonset="rolling", state="pending"}'
    values: 0+0x70
  alert_rule_test:
  - {alertname: DaemonSetPodsPending, eval_time: 59m, exp_alerts: []}
  - alertname: DaemonSetPodsPending
    eval_time: 61m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: storage, daemonset: csi, state: pending}
      exp_annotations:
        summary: storage/csi lacks a ready, current pod on 1 of its nodes.
- name: coverage that is not known alerts
  interval: 1m
  input_series:
  - {series: 'toleration_propagator_status_current{instance="a"}', values: 1+0x9 0+0x20}
  alert_rule_test:
  - {alertname: DaemonSetCoverageUnknown, eval_time: 19m, exp_alerts: []}
  - alertname: DaemonSetCoverageUnknown
    eval_time: 21m
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations:
        summary: status --listen is not scraped, or cannot watch the cluster. Its log says why.
- name: a sidecar alerts until it is superseded
  interval: 1m
  input_series:
  - {series: 'toleration_propagator_objects_out_of_sync{instance="new"}', values: 2+0x1500}
  - {series: 'toleration_propagator_objects_paused{instance="new"}', values: 1+0x1500}
  - {series: 'toleration_propagator_ready{instance="new"}', values: 0+0x1500}
  - {series: 'toleration_propagator_superseded{instance="new"}', values: 0+0x1500}
  - {series: 'toleration_propagator_objects_out_of_sync{instance="old"}', values: 2+0x1500}
  - {series: 'toleration_propagator_objects_paused{instance="old"}', values: 1+0x1500}
  - {series: 'toleration_propagator_ready{instance="old"}', values: 0+0x1500}
  - {series: 'toleration_propagator_superseded{instance="old"}', values: 1+0x1500}
  alert_rule_test:
  - {alertname: TolerationPropagatorOutOfSync, eval_time: 14m, exp_alerts: []}
  - alertname: TolerationPropagatorOutOfSync
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: warning, instance: new}
      exp_annotations:
        summary: 2 of the sidecar's objects are not as they should be. See the deployer's Events.
  - {alertname: TolerationPropagatorNotReady, eval_time: 14m, exp_alerts: []}
  - alertname: TolerationPropagatorNotReady
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: warning, instance: new}
      exp_annotations:
        summary: The sidecar is not Ready, so OLM neither upgrades nor reconfigures the operator.
  - {alertname: TolerationPropagatorPaused, eval_time: 23h, exp_alerts: []}
  - alertname: TolerationPropagatorPaused
    eval_time: 24h1m
    exp_alerts:
    - exp_labels: {severity: info, instance: new}
      exp_annotations:
        summary: 1 of the sidecar's objects have been paused for a day, and get no new tolerations.
- name: many repairs alert, and a few do not
  interval: 1m
  input_series:
  - {series: 'toleration_propagator_repairs_total{instance="fighting"}', values: 0+1x60}
  - {series: 'toleration_propagator_repairs_total{instance="calm"}', values: 0+0x29 3+0x30}
  alert_rule_test:
  - {alertname: TolerationPropagatorKeepsRepairing, eval_time: 5m, exp_alerts: []}
  - alertname: TolerationPropagatorKeepsRepairing
    eval_time: 1h
    exp_alerts:
    - exp_labels: {severity: info, instance: fighting}
      exp_annotations:
        summary: Something keeps changing the sidecar's objects. The deployer's Events name it.
