# Sample alerts. With the Prometheus Operator, use this file as the spec of a PrometheusRule.
# Test a change with: promtool test rules prometheus-rules.test.yaml
groups:
# Alerts on the metrics of status --listen. Scrape with honor_labels, so that the namespace label is the DaemonSet's.
- name: daemonset-coverage
  rules:
  # Subtracts the accepted nodes, such as a node with a transient taint or with a taint that --ignore-taint names.
  - record: daemonset:toleration_propagator_problem_nodes:max
    expr: >-
      max by (namespace, daemonset, state)
      (toleration_propagator_daemonset_nodes - toleration_propagator_daemonset_accepted_nodes)
  - alert: DaemonSetPodsStranded
    expr: daemonset:toleration_propagator_problem_nodes:max{state="stranded"} > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "The next rollout of {{ $labels.namespace }}/{{ $labels.daemonset }} will lose {{ $value }} of its pods to a taint."
  - alert: DaemonSetPodsEvicted
    expr: daemonset:toleration_propagator_problem_nodes:max{state="evicted"} > 0
    for: 1m
    labels: {severity: warning}
    annotations:
      summary: "A taint evicts {{ $labels.namespace }}/{{ $labels.daemonset }} from {{ $value }} of its nodes."
  # Fires if a taint has removed a pod, if a startup taint has blocked a node for an hour, or if a DaemonSet is blocked on every
  # node that it selects. With --fail-on blocked, fires for any blocked node.
  - alert: DaemonSetBlocked
    expr: daemonset:toleration_propagator_problem_nodes:max{state="blocked"} > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "Taints keep {{ $labels.namespace }}/{{ $labels.daemonset }} off {{ $value }} of its nodes."
  # The 1h delay exceeds most rollouts, during which nodes with outdated pods count as pending.
  - alert: DaemonSetPodsPending
    expr: daemonset:toleration_propagator_problem_nodes:max{state="pending"} > 0
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.daemonset }} lacks a ready, current pod on {{ $value }} of its nodes."
  - alert: DaemonSetCoverageUnknown
    expr: absent(toleration_propagator_status_current == 1)
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: status --listen is not scraped, or cannot watch the cluster. Its log says why.
# Alerts on the metrics of run --listen. A superseded sidecar no longer manages any object.
- name: toleration-propagator
  rules:
  - alert: TolerationPropagatorOutOfSync
    expr: toleration_propagator_objects_out_of_sync > 0 unless toleration_propagator_superseded == 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} of the sidecar's objects are not as they should be. See the deployer's Events."
  - alert: TolerationPropagatorNotReady
    expr: toleration_propagator_ready == 0 unless toleration_propagator_superseded == 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The sidecar is not Ready, so OLM neither upgrades nor reconfigures the operator.
  - alert: TolerationPropagatorPaused
    expr: toleration_propagator_objects_paused > 0 unless toleration_propagator_superseded == 1
    for: 1d
    labels: {severity: info}
    annotations:
      summary: "{{ $value }} of the sidecar's objects have been paused for a day, and get no new tolerations."
  - alert: TolerationPropagatorKeepsRepairing
    expr: increase(toleration_propagator_repairs_total[1h]) > 10
    labels: {severity: info}
    annotations:
      summary: Something keeps changing the sidecar's objects. The deployer's Events name it.
