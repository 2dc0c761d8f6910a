{{- $data := dict }}
{{- range $key, $given := dict "api-key" .Values.apiKey "hub-token" .Values.hubToken "auth_token" .Values.rayToken }}
  {{- if $given.value }}{{ $_ := set $data $key ($given.value | b64enc) }}{{ end }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "baton.name" $ }}-secrets
  labels: {{- include "baton.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
