{{- define "baton.nodeProbes" -}}
startupProbe: {httpGet: {path: /api/healthz, port: 52365}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120}
livenessProbe: {httpGet: {path: /api/healthz, port: 52365}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: {{ .waitsForHead | ternary 66 12 }}}
{{- end }}

{{- define "baton.head" -}}
command:
  - baton
  - node
  - --head
  - --ip=$(POD_IP)
  - --
  - --num-cpus=0
  - --memory=0
  - --dashboard-host=0.0.0.0
  - --temp-dir=/tmp/ray  # where KubeRay's autoscaler looks. A pod has no other user
  - --metrics-export-port=8080
  {{- if and .Values.redis.address .Values.redis.passwordSecret }}
  - --redis-password=$(REDIS_PASSWORD)  # KubeRay sets that variable, and the one with the address
  {{- end }}
  {{- if .Values.autoscaling.enabled }}
  - --no-monitor  # KubeRay runs the autoscaler beside it
  {{- end }}
ports:
  - {name: serve, containerPort: 8000}
  - {name: gcs-server, containerPort: 6379}
  - {name: dashboard, containerPort: 8265}
readinessProbe: {httpGet: {path: /api/gcs_healthz, port: 8265}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 6}
{{ include "baton.nodeProbes" (dict "waitsForHead" false) }}
{{- end }}

{{- define "baton.worker" -}}
command:
  - baton
  - node
  - --address=$(FQ_RAY_IP):6379
  - --group={{ .name }}
  - --drain-seconds={{ .drainSeconds }}
  - --ip=$(POD_IP)
  - --
  - --num-cpus=$(POD_CORES)
  - --num-gpus={{ include "baton.gpus" . }}
  - --memory=$(POD_MEMORY)
  - --temp-dir=/tmp/ray
  - --metrics-export-port=8080
ports:
  - {name: serve, containerPort: 8000}
{{- /* Serve runs its proxy only beside replicas, so a pod without one is not ready, and gets no requests. */}}
readinessProbe: {httpGet: {path: /-/healthz, port: 8000}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 1}
{{ include "baton.nodeProbes" (dict "waitsForHead" (ne .redis.address "")) }}
{{- end }}

{{- if eq .Values.mode "cluster" }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ include "baton.name" . | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  upgradeStrategy: {type: NewCluster}  # with None, KubeRay would ignore a new image
  rayClusterDeletionDelaySeconds: {{ .Values.drainSeconds }}
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000, keep_alive_timeout_s: 120}
    applications:
      - name: baton
        route_prefix: /
        import_path: baton.app:build
        args: {{- include "baton.config" . | nindent 10 }}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      {{- with include "baton.secret" (list . .Values.rayToken) }}
      secretName: {{ quote . }}
      {{- end }}
    {{- if .Values.redis.address }}
    gcsFaultToleranceOptions:
      redisAddress: {{ .Values.redis.address | quote }}
      {{- with .Values.redis.passwordSecret }}
      redisPassword: {valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}}
      {{- end }}
    {{- end }}
    enableInTreeAutoscaling: {{ .Values.autoscaling.enabled }}
    {{- if .Values.autoscaling.enabled }}
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: {{ .Values.autoscaling.idleSeconds }}
      {{- /* Nothing else would restart this container. */}}
      args:
        - >-
          trap exit TERM; while true; do
          ray kuberay-autoscaler --cluster-name $(RAY_CLUSTER_NAME) --cluster-namespace $(RAY_CLUSTER_NAMESPACE) & wait;
          sleep 5; done
      resources: {limits: {cpu: 500m, memory: 1Gi}}
      securityContext: {{- include "baton.securityContext" . | nindent 8 }}
    {{- end }}
    {{- /* The commands are the chart's own. The autoscaler learns from rayStartParams what a new pod would offer. */}}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", memory: "0"}
      template: {{- include "baton.pod" (dict "root" . "size" .Values.head "isHead" true "container" (include "baton.head" .)) | nindent 8 }}
    workerGroupSpecs:
      {{- range .Values.workerGroups }}
      {{- $counts := include "baton.podCounts" . | fromJson }}
      - groupName: {{ quote .name }}
        replicas: {{ $counts.minReplicas }}
        minReplicas: {{ $counts.minReplicas }}
        maxReplicas: {{ $counts.maxReplicas }}
        rayStartParams:
          resources: {{ dict (print "baton-" .name) 1 | toJson | quote | squote }}
        template: {{- include "baton.pod" (dict "root" $ "size" . "container" (include "baton.worker" (merge (pick $.Values "drainSeconds" "redis") .))) | nindent 10 }}
      {{- end }}
{{- end }}
