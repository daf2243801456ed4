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
  version: "0.1.0"
  maturity: alpha
  minKubeVersion: "1.30.0"
  provider:
    name: toleration-propagator
  installModes:
  - type: OwnNamespace
    supported: true
  - type: SingleNamespace
    supported: true
  - type: MultiNamespace
    supported: false
  - type: AllNamespaces
    supported: true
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
              containers:
              - name: toleration-propagator
                image: example.com/toleration-propagator:0.3.0
                args:
                - run
                - --deployment=node-agent-deployer
                - --manifests=/manifests
                - --manifests-sha256=a5e6ea82e092a3dd24e01e57fbc7b779e1a65704f22b053453dd795fa53997d0
                - --prune
                - --record=toleration-propagator-node-agent
                - --bundle-role=toleration-propagator-node-agent
                - --listen=:8737
                env:
                - name: RELATED_IMAGE_AGENT
                  value: example.com/node-agent:0.1.0
                ports:
                - name: propagator
                  containerPort: 8737
                readinessProbe:
                  httpGet:
                    path: /readyz
                    port: 8737
                  periodSeconds: 2
                  timeoutSeconds: 5
                  failureThreshold: 3
                livenessProbe:
                  httpGet:
                    path: /healthz
                    port: 8737
                  periodSeconds: 20
                  timeoutSeconds: 5
                  failureThreshold: 6
                resources:
                  requests:
                    cpu: 10m
                    memory: 16Mi
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities:
                    drop:
                    - ALL
                  readOnlyRootFilesystem: true
                  runAsNonRoot: true
                  seccompProfile:
                    type: RuntimeDefault
                terminationMessagePolicy: FallbackToLogsOnError
                volumeMounts:
                - name: toleration-propagator-manifests
                  mountPath: /manifests
                  readOnly: true
              volumes:
              - name: toleration-propagator-manifests
                configMap:
                  name: node-agent-manifests-1e8ca1c50156
      clusterPermissions:
      - serviceAccountName: node-agent-deployer
        rules:
        - apiGroups:
          - ""
          resources:
          - nodes
          verbs:
          - list
  relatedImages:
  - name: agent
    image: example.com/node-agent:0.1.0
  - name: toleration-propagator
    image: example.com/toleration-propagator:0.3.0
