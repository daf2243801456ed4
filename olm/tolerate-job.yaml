# Adds a toleration for key=true:NoSchedule to Longhorn's DaemonSets, and waits until worker-1 can
# mount Longhorn volumes. Set the image, the toleration and the node, then apply this file in longhorn-system.
#
# If the cluster serves MutatingAdmissionPolicy, the Job creates two policies. They add the toleration
# to each write of those DaemonSets, and to the engine-image DaemonSets of later Longhorn releases.
apiVersion: v1
kind: ServiceAccount
metadata: {name: tolerate}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: tolerate}
rules:
- {apiGroups: [apps], resources: [daemonsets], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [namespaces], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: tolerate}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tolerate}
subjects: [{kind: ServiceAccount, name: tolerate, namespace: longhorn-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: tolerate-wait}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: tolerate-wait}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tolerate-wait}
subjects: [{kind: ServiceAccount, name: tolerate, namespace: longhorn-system}]
---
# The permission to write a policy allows changing any object in the cluster. Delete this binding
# once the Job has finished; the policies remain. Without this binding, the Job only patches the
# existing DaemonSets, and you must run it again for each new engine image.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: tolerate-policies}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tolerate-policies}
subjects: [{kind: ServiceAccount, name: tolerate, namespace: longhorn-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: tolerate-policies}
rules:
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingadmissionpolicies, mutatingadmissionpolicybindings]
  verbs: [get, create, patch, delete]
---
apiVersion: batch/v1
kind: Job
metadata: {name: tolerate}
spec:
  template:
    spec:
      serviceAccountName: tolerate
      restartPolicy: OnFailure
      initContainers:
      - name: engine-images
        image: example.com/toleration-propagator:0.3.0
        args: [tolerate, daemonsets, -l, longhorn.io/component=engine-image, --toleration, "key=true:NoSchedule",
          --wait, --node, worker-1]
      containers:
      - name: csi-plugin
        image: example.com/toleration-propagator:0.3.0
        args: [tolerate, daemonset/longhorn-csi-plugin, --toleration, "key=true:NoSchedule",
          --wait, --node, worker-1, --csi-driver, driver.longhorn.io]
