{{- $data := dict }}
{{- range $key, $given := dict "api-key" .Values.apiKey "hub-token" .Values.hubToken "auth_token" .Values.rayToken }}
  {{- if $given.value }}{{ $_ := set $data $key ($given.value | b64enc) }}{{ end }}
{{- end }}
{{- if not (or .Values.apiKey.value .Values.apiKey.secret .Values.noAuth) }}
  {{- /* An upgrade keeps the key that the release has. */}}
  {{- $installed := lookup "v1" "Secret" .Release.Namespace (print (include "baton.name" .) "-secrets") }}
  {{- $_ := set $data "api-key" (dig "data" "api-key" (randAlphaNum 48 | b64enc) $installed) }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "baton.name" $ }}-secrets
  labels: {{- include "baton.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
