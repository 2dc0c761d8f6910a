{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" . | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from: {{ toJson .Values.networkPolicy.clients }}
    {{- if eq .Values.mode "cluster" }}
    - from:
        - podSelector:
            matchLabels: {{- include "baton.selector" . | nindent 14 }}
    - ports: [{port: 8265}, {port: 8000}]
      from: {{ toJson .Values.networkPolicy.operator }}
    {{- end }}
{{- end }}
