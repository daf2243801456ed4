# Serves the node states of every DaemonSet as Prometheus metrics, on port 8080 of the Service. It has read-only permissions.
# Set the image, and then run: kubectl apply -f status-monitor.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: daemonset-status
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: daemonset-status, namespace: daemonset-status}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: daemonset-status}
rules:
- {apiGroups: [""], resources: [namespaces, nodes, pods], verbs: [list, watch]}
- {apiGroups: [apps], resources: [controllerrevisions, daemonsets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: daemonset-status}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: daemonset-status}
subjects: [{kind: ServiceAccount, name: daemonset-status, namespace: daemonset-status}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: daemonset-status, namespace: daemonset-status}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: daemonset-status}
  template:
    metadata:
      labels: {app.kubernetes.io/name: daemonset-status}
    spec:
      serviceAccountName: daemonset-status
      # The monitor remembers in memory which nodes had a pod, so it must outlast a taint that evicts those pods.
      tolerations:
      - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
      - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
      - {operator: Exists, effect: NoExecute}
      containers:
      - name: status
        image: example.com/toleration-propagator:0.3.0
        # To alert on any blocked node, add --fail-on=blocked, and --ignore-taint for each taint that is meant to block pods.
        args: [status, -A, "--listen=:8080"]
        ports: [{name: metrics, containerPort: 8080}]
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
        resources:
          requests: {cpu: 10m, memory: 32Mi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: daemonset-status
  namespace: daemonset-status
  labels: {app.kubernetes.io/name: daemonset-status}
spec:
  selector: {app.kubernetes.io/name: daemonset-status}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
