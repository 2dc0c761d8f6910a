{{- define "baton.name" -}}
{{- if gt (len .Release.Name) 40 }}{{ fail "KubeRay needs a release name of at most 40 characters" }}{{ end -}}
{{ .Release.Name }}
{{- end }}

{{- define "baton.selector" -}}
app.kubernetes.io/part-of: baton
app.kubernetes.io/instance: {{ include "baton.name" . | quote }}
{{- end }}

{{- define "baton.labels" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Baton's configuration, with the worker groups in it. */}}
{{- define "baton.config" -}}
{{- $config := deepCopy (.Values.config | default dict) }}
{{- if kindIs "string" $config }}
  {{- $config = fromYaml $config }}
  {{- with $config.Error }}{{ fail (print "config: " .) }}{{ end }}
{{- end }}
{{- if or $config.api_key $config.api_keys }}
  {{- fail "A key in config would be readable by all who can see the release's objects. Use apiKey" }}
{{- end }}
{{- $config = merge (omit $config "cluster" "address" "host" "port") (dict "logs" (dict "level" "info")) }}
{{- if .Values.noAuth }}{{ $_ := set $config "no_auth" true }}{{ end }}
{{- $_ := set $config "drain_seconds" .Values.drainSeconds }}
{{- if eq .Values.mode "cluster" }}
  {{- $groups := dict }}
  {{- range .Values.workerGroups }}
    {{- if hasKey $groups .name }}{{ fail (print "Two worker groups are called " .name) }}{{ end }}
    {{- $_ := set $groups .name (dict "stages" .stages "gpus" (.gpus | default "0")) }}
  {{- end }}
  {{- $_ := set $config "cluster" (dict "gateways" .Values.gateways "groups" $groups) }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* The name of the Secret that holds one of the three, or nothing. Takes the root and that value. */}}
{{- define "baton.secret" -}}
{{- $given := index . 1 }}
{{- if and $given.secret $given.value }}{{ fail (print "A value is given beside the secret " $given.secret ". Empty one of them") }}{{ end }}
{{- if $given.secret }}{{ $given.secret }}{{ else if $given.value }}{{ include "baton.name" (first .) }}-secrets{{ end }}
{{- end }}

{{/* The name of the Secret that holds the API key. It is the chart's own if none is given, and nothing with noAuth. */}}
{{- define "baton.keySecret" -}}
{{- $given := include "baton.secret" (list . .Values.apiKey) }}
{{- if $given }}{{ $given }}{{ else if not .Values.noAuth }}{{ include "baton.name" . }}-secrets{{ end }}
{{- end }}

{{/* A worker group's range of pods, as JSON under KubeRay's names. */}}
{{- define "baton.podCounts" -}}
{{- $fewest := hasKey . "minPods" | ternary .minPods 1 | int }}
{{- $most := .maxPods | default (max 1 $fewest) | int }}
{{- if lt $most $fewest }}{{ fail (print "The worker group " .name " has a maxPods below its minPods") }}{{ end }}
{{- dict "minReplicas" $fewest "maxReplicas" $most | toJson }}
{{- end }}

{{- define "baton.gpus" -}}
{{ .gpus | default "0" | splitList "x" | first }}
{{- end }}

{{- define "baton.securityContext" -}}
runAsNonRoot: true
runAsUser: 1000
allowPrivilegeEscalation: false
seccompProfile: {type: RuntimeDefault}
capabilities: {drop: [ALL]}
{{- end }}
