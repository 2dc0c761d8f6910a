{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "baton.name" . | quote }}
  labels: {{- merge (deepCopy .Values.monitoring.labels) (include "baton.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
      {{- if eq .Values.mode "cluster" }}
      ray.io/node-type: head  # every pod answers for the whole cluster, so more would count it twice
      {{- end }}
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      {{- with include "baton.keySecret" . }}
      authorization: {credentials: {name: {{ quote . }}, key: api-key}}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "baton.name" . | quote }}
  labels: {{- merge (deepCopy .Values.monitoring.labels) (include "baton.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- /* Each release has the rules for its own job. */}}
  {{- .Files.Get "files/alerts.yaml" | replace `job="baton"` (printf `job="%s/%s"` .Release.Namespace (include "baton.name" .)) | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "baton.name" . }}-dashboard
  labels: {{- include "baton.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  baton.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
