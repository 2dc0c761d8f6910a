{{- if and .Values.cache.size (not .Values.cache.claim) }}
{{- if and (eq .Values.cache.accessMode "ReadWriteMany") (not .Values.cache.storageClass) }}
  {{- fail "cache.storageClass must name a class that offers ReadWriteMany" }}
{{- end }}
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
