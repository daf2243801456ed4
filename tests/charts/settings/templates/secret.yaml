apiVersion: v1
kind: Secret
metadata:
  name: agent
type: {{ .Values.secretType }}
data:
  token: {{ .Values.token | b64enc | quote }}
  {{- if .Values.certificates }}
  ca.crt: {{ randAlphaNum 8 | b64enc }}
  {{- end }}
{{- with .Values.encodedKey }}
---
apiVersion: v1
kind: Secret
metadata:
  name: encoded
data:
  key: {{ . }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: verbatim
  annotations: {toleration-propagator/substitute: "false"}
data:
  text: {{ .Values.verbatimText | quote }}
