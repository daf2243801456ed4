apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: toleration-propagator-node-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: toleration-propagator-node-agent
subjects:
- kind: ServiceAccount
  name: node-agent-deployer
