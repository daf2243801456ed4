apiVersion: v1
kind: ConfigMap
metadata:
  name: node-agent-manifests-1e8ca1c50156
immutable: true
data:
  daemonset.yaml: |
    apiVersion: apps/v1
    kind: DaemonSet
    metadata:
      name: node-agent
    spec:
      selector:
        matchLabels:
          app.kubernetes.io/name: node-agent
      template:
        metadata:
          labels:
            app.kubernetes.io/name: node-agent
        spec:
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 1
          containers:
          - name: agent
            image: ${RELATED_IMAGE_AGENT}
            command:
            - sh
            - -c
            - while true; do echo "watching $NODE"; sleep 60; done
            env:
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            resources:
              requests:
                cpu: 1m
                memory: 8Mi
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
              runAsNonRoot: true
              seccompProfile:
                type: RuntimeDefault
