apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-collector
  namespace: {{ .Release.Namespace }}
spec:
  selector: {app.kubernetes.io/name: {{ .Release.Name }}-collector}
  ports:
  - port: 24224
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-collector
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .Release.Name }}-collector}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ .Release.Name }}-collector}
    spec:
      containers:
      - name: collector
        image: {{ .Values.registry }}/log-collector:{{ .Values.collector.tag }}
        args:
        - --archiver-image={{ .Values.registry }}/log-archiver:{{ .Values.collector.tag }}
