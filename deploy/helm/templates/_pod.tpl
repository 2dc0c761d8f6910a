{{/* A pod's template. Takes root, size (the head, a group or single), container, whose keys are added, and isHead. */}}
{{- define "baton.pod" -}}
{{- $values := .root.Values }}
{{- $gpus := include "baton.gpus" .size | int }}
{{- $rdma := and $values.rdma.enabled (gt $gpus 0) }}
{{- $isSingle := eq $values.mode "single" -}}
metadata:
  labels: {{- include "baton.selector" .root | nindent 4 }}
  annotations:
    {{- if not $isSingle }}
    ray.io/overwrite-container-cmd: "true"
    {{- end }}
    {{- /* So that these get new pods too. KubeRay by itself would not see new tolerations. */}}
    baton/checksum: {{ list (include "baton.config" .root) .size.tolerations $values.apiKey $values.hubToken | toJson | sha256sum | quote }}
    {{- if .isHead }}
    cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    karpenter.sh/do-not-disrupt: "true"
    {{- end }}
    {{- if and $rdma $values.rdma.networks }}
    k8s.v1.cni.cncf.io/networks: {{ $values.rdma.networks | quote }}
    {{- end }}
    {{- with $values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  enableServiceLinks: false  # a Service called baton would set BATON_PORT
  terminationGracePeriodSeconds: {{ add $values.drainSeconds 15 }}
  securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ . | quote }}
  {{- end }}
  {{- with $values.imagePullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  {{- with pick .size "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}{{ toYaml . | nindent 2 }}{{ end }}
  containers:
    - name: baton
      image: {{ .size.image | default $values.image | quote }}
      imagePullPolicy: {{ $values.imagePullPolicy }}
      {{- .container | trim | nindent 6 }}
      securityContext: {{- include "baton.securityContext" . | nindent 8 }}
      resources:
        limits:
          cpu: {{ .size.cpu | quote }}
          memory: {{ .size.memory | quote }}
          {{- if $gpus }}
          nvidia.com/gpu: {{ $gpus }}
          {{- end }}
          {{- if $rdma }}
          {{ $values.rdma.resource }}: 1
          {{- end }}
      env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: POD_CORES, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
        - {name: POD_MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory}}}
        {{- with include "baton.keySecret" .root }}
        - {name: BATON_API_KEY, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: api-key}}}
        {{- end }}
        {{- with include "baton.secret" (list .root $values.hubToken) }}
        - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: hub-token}}}
        {{- end }}
        {{- range $name, $value := $values.env }}
        - {name: {{ quote $name }}, value: {{ quote $value }}}
        {{- end }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- if $isSingle }}
        - {name: config, mountPath: /etc/baton}
        {{- end }}
        {{- with $values.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: cache
      {{- if or $values.cache.claim $values.cache.size }}
      persistentVolumeClaim: {claimName: {{ $values.cache.claim | default (print (include "baton.name" .root) "-cache") | quote }}}
      {{- else if $values.cache.hostPath }}
      hostPath: {path: {{ $values.cache.hostPath | quote }}, type: Directory}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory | quote }}}}
    {{- if $isSingle }}
    - {name: config, configMap: {name: {{ include "baton.name" .root | quote }}}}
    {{- end }}
    {{- with $values.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
