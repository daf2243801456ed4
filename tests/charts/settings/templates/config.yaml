apiVersion: v1
kind: ConfigMap
metadata:
  name: agent
data:
  agent.yaml: |
    {{- dict "cluster" .Values.cluster "logs" .Values.logs | toYaml | nindent 4 }}
    greeting: {{ .Values.greeting }}
    {{- if and .Values.logs (eq .Values.mode "pull") }}
    pullLogs: true
    {{- end }}
    rules:
      {{- .Values.rules | nindent 6 }}
    pipeline:
      {{- toYaml .Values.pipeline | nindent 6 }}
  agent.json: {{ dict "cluster" .Values.cluster "mode" .Values.mode "tags" .Values.tags | toJson | quote }}
  agent.toml: |
    region = {{ .Values.region | quote }}
