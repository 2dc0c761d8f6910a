{{- /* A RayCluster cannot be scaled as a Deployment is, so Kubernetes takes only a whole minAvailable for its pods. */}}
{{- if and .Values.disruptionBudgets (eq .Values.mode "cluster") }}
{{- $budgets := list }}
{{- if not .Values.redis.address }}
  {{- $budgets = append $budgets (dict "name" "head" "fewest" 1 "labels" (dict "ray.io/node-type" "head")) }}
{{- end }}
{{- range .Values.workerGroups }}
  {{- $fewest := sub (include "baton.podCounts" . | fromJson).minReplicas 1 }}
  {{- if gt $fewest 0 }}
    {{- $budgets = append $budgets (dict "name" (print "group-" .name) "fewest" $fewest "labels" (dict "ray.io/group" .name)) }}
  {{- end }}
{{- end }}
{{- range $budgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "baton.name" $ }}-{{ .name }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ .fewest }}
  unhealthyPodEvictionPolicy: AlwaysAllow  # a worker without a replica is not ready, and may always go
  selector:
    matchLabels: {{- merge .labels (include "baton.selector" $ | fromYaml) | toYaml | nindent 6 }}
{{- end }}
{{- end }}
