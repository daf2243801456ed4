{{- if and .Values.hostAccess (eq .Values.mode "pull") }}
{{- fail "pull mode cannot use the host" }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Values.accountName }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app: agent}
  template:
    metadata:
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum }}
      labels:
        app: agent
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ .Values.accountName }}
      securityContext: {runAsUser: {{ .Values.runAsUser }}}
      containers:
      - name: agent
        image: example.com/agent:{{ .Values.tag }}
        command: [sh, -c, {{ printf "exec agent --greeting=%s" .Values.greeting | quote }}]
        args:
        - --level={{ .Values.level }}
        - --interval={{ .Values.interval }}
        - --shard={{ .Values.shard | sha256sum | trunc 4 }}
        - --buffer={{ if gt (int .Values.bufferSize) 500 }}disk:{{ end }}{{ .Values.bufferSize }}
        {{- if gt (int .Values.workers) 1 }}
        - --workers={{ .Values.workers }}
        {{- end }}
        {{- range .Values.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        - {name: TAGS, value: {{ join "," .Values.tags | quote }}}
        - {name: REGION, value: {{ .Values.region | upper | quote }}}
        envFrom:
        - configMapRef: {name: agent}
        - secretRef: {name: agent}
        ports:
        - containerPort: {{ .Values.port }}
        {{- with .Values.resources }}
        resources:
          {{- toYaml . | nindent 10 }}
        {{- end }}
      {{- if .Values.hostAccess }}
      - name: host
        image: example.com/host-reader:1.0
        securityContext: {privileged: true}
      {{- end }}
      volumes:
        {{- toYaml .Values.volumes | nindent 8 }}
{{- if .Values.logs }}
---
apiVersion: v1
kind: Service
metadata:
  name: agent-logs
spec:
  selector: {app: agent}
  ports:
  - port: {{ .Values.port }}
{{- end }}
