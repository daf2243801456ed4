# Apply this file in the namespace node-agent-test. okd-test.sh substitutes the catalog image.
apiVersion: operators.coreos.com/v1alpha1
kind: CatalogSource
metadata:
  name: node-agent
spec:
  sourceType: grpc
  image: example.com/node-agent-catalog:0.1.0
  grpcPodConfig:
    securityContextConfig: restricted
---
apiVersion: operators.coreos.com/v1
kind: OperatorGroup
metadata:
  name: node-agent
spec:
  targetNamespaces: [node-agent-test]
---
apiVersion: operators.coreos.com/v1alpha1
kind: Subscription
metadata:
  name: node-agent
spec:
  name: node-agent
  channel: alpha
  source: node-agent
  sourceNamespace: node-agent-test
  config:
    tolerations:
    - {key: keep-out, operator: Equal, value: "yes", effect: NoSchedule}
