{{- define "baton.single" -}}
command: [baton, serve, --config=/etc/baton/baton.yaml, --host=0.0.0.0, --port=8000]
ports:
  - {name: serve, containerPort: 8000}
{{- /* Two hours for every model to start. After that, one model's trouble must not take the others out of the Service. */}}
startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, timeoutSeconds: 10, failureThreshold: 1440}
readinessProbe: {httpGet: {path: /health/live, port: 8000}, periodSeconds: 5, timeoutSeconds: 10}
livenessProbe: {httpGet: {path: /health/live, port: 8000}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 12}
lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}  # until the Service has stopped sending requests
{{- end }}

{{- if eq .Values.mode "single" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "baton.name" . | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
data:
  baton.yaml: | {{- include "baton.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" . | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  replicas: 1
  progressDeadlineSeconds: 7200
  strategy:
    type: {{ .Values.single.strategy }}
    {{- if eq .Values.single.strategy "RollingUpdate" }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
  template: {{- include "baton.pod" (dict "root" . "size" .Values.single "container" (include "baton.single" .)) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}-serve-svc  # as KubeRay calls its own
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  selector: {{- include "baton.selector" . | nindent 4 }}
  ports:
    - {name: serve, port: 8000, targetPort: serve}
{{- end }}
