{{- if .Values.httpRoute.enabled }}
{{- if not .Values.httpRoute.parentRefs }}{{ fail "httpRoute.parentRefs must name a Gateway" }}{{ end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ include "baton.name" . | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  hostnames: [{{ required "httpRoute.host must name the server" .Values.httpRoute.host | quote }}]
  rules:
    - backendRefs: [{name: {{ include "baton.name" . }}-serve-svc, port: 8000}]
      timeouts: {request: 0s}  # none: a stream may be long, and Baton has a deadline of its own
{{- end }}
