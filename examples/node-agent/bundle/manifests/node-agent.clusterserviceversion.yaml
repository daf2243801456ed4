apiVersion: operators.coreos.com/v1alpha1
kind: ClusterServiceVersion
metadata:
  name: node-agent.v0.1.0
  annotations:
    alm-examples: "[]"
    capabilities: Basic Install
    features.operators.openshift.io/disconnected: "true"
    features.operators.openshift.io/fips-compliant: "false"
    features.operators.openshift.io/proxy-aware: "true"
    features.operators.openshift.io/tls-profiles: "false"
    features.operators.openshift.io/token-auth-aws: "false"
    features.operators.openshift.io/token-auth-azure: "false"
    features.operators.openshift.io/token-auth-gcp: "false"
spec:
  displayName: Example Node Agent
  description: Runs one small pod on every node that the Subscription's tolerations allow.
  version: 0.1.0
  maturity: alpha
  minKubeVersion: 1.30.0
  provider:
    name: toleration-propagator
  installModes:
  - {type: OwnNamespace, supported: true}
  - {type: SingleNamespace, supported: true}
  - {type: MultiNamespace, supported: false}
  - {type: AllNamespaces, supported: true}
  install:
    strategy: deployment
    spec:
      deployments:
      - name: node-agent-deployer
        spec:
          replicas: 1
          strategy:
            type: Recreate
          selector:
            matchLabels:
              app.kubernetes.io/name: node-agent-deployer
          template:
            metadata:
              labels:
                app.kubernetes.io/name: node-agent-deployer
            spec:
              serviceAccountName: node-agent-deployer
              # This example has no operator of its own. `package` adds the sidecar here.
              containers: []
