{{- /* KubeRay passes no new minPods or maxPods on to a cluster that is running, so a job does after each upgrade. */}}
{{- if eq .Values.mode "cluster" }}
{{- $name := print (include "baton.name" .) "-resize" }}
{{- $counts := dict }}
{{- range .Values.workerGroups }}{{ $_ := set $counts .name (include "baton.podCounts" . | fromJson) }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
rules:
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with pick .Values.head "nodeSelector" "tolerations" }}{{ toYaml . | nindent 6 }}{{ end }}
      containers:
        - name: resize
          image: {{ .Values.head.image | default .Values.image | quote }}
          command:
            - python
            - -c
            - {{ .Files.Get "files/resize.py" | quote }}
            - https://kubernetes.default.svc
            - /var/run/secrets/kubernetes.io/serviceaccount
            - {{ include "baton.name" . | quote }}
            - {{ toJson $counts | quote }}
          securityContext: {{- include "baton.securityContext" . | nindent 12 }}
          resources: {limits: {cpu: 100m, memory: 64Mi}}
{{- end }}
