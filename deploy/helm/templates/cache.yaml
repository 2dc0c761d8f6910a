{{- if and .Values.cache.size (not .Values.cache.claim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "baton.name" . }}-cache
  labels: {{- include "baton.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ .Values.cache.size | quote }}}}
{{- end }}
