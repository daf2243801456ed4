apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-uninstall
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-delete
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: uninstall
        image: {{ .Values.registry }}/log-collector:{{ .Values.collector.tag }}
        args: [--delete-archives]
