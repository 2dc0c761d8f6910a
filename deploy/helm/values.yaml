# cluster: a RayService, which needs KubeRay 1.7 or newer. single: one pod that runs `baton serve`.
mode: cluster

image: baton:0.1.0-cpu  # built from docker/Dockerfile, and pushed where the cluster can pull it
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Baton's configuration: keys and values, or a file's text, as from `--set-file config=baton.yaml`.
# Without it, the default models. The chart sets `cluster` and `drain_seconds`, and logs every request.
config:

drainSeconds: 120  # for running requests, before an old cluster or pod goes

# Each is a `value`, or the name of a `secret` of yours that has the key in the comment.
apiKey: {value: "", secret: ""}    # api-key; with neither, the chart makes one
hubToken: {value: "", secret: ""}  # hub-token
rayToken: {value: "", secret: ""}  # auth_token; with neither, KubeRay makes one
noAuth: false                      # serve without an API key

# The head and the groups also take image, runtimeClassName, nodeSelector, tolerations and affinity.
head:
  cpu: 2
  memory: 8Gi

# With a Redis server of yours, workers and their replicas outlive the head. Give the gateways a worker group then.
redis:
  address: ""         # HOST:PORT, or rediss://HOST:PORT
  passwordSecret: ""  # the name of a Secret of yours with the key `password`

disruptionBudgets: true  # a node's drain takes one of each group's minPods at a time, and the head only with redis

gateways: 1  # on the head, unless a group has `gateway` among its stages

workerGroups:
  - name: all
    stages: [ar, diffusion, acoustic]  # each STAGE, MODEL/STAGE or gateway
    # gpus: 1x80                       # of one pod, as COUNTxCARD, or COUNTxGB in units of 2^30 bytes
    cpu: 4
    memory: 16Gi
    minPods: 1
    maxPods: 1

autoscaling:
  enabled: true      # pods are added for replicas that have no room, up to each group's maxPods
  idleSeconds: 300   # after which a pod without a replica goes

# With mode single. It takes gpus and those five too.
single:
  strategy: RollingUpdate  # which needs spare GPUs; or Recreate
  cpu: 4
  memory: 16Gi

# For weights and compiled kernels. With none of these, each pod downloads to its own disk.
cache:
  claim: ""          # a PersistentVolumeClaim of yours
  size: ""           # or the chart makes one, which outlives the release
  storageClass: ""   # needed for ReadWriteMany, which a default class seldom offers
  accessMode: ReadWriteMany
  hostPath: ""       # or a folder on each node, which user 1000 may write to

sharedMemory: 4Gi  # 1 for Ray's object store, and the rest for UCX and the workers of engines

# For pods with GPUs. Without it, KV crosses between pods by TCP.
rdma:
  enabled: false
  resource: rdma/rdma_shared_device_a  # as the cluster's device plug-in calls it
  networks: ""                         # Multus attachments, if the fabric needs them

# Whatever stands in front must not buffer responses, and must allow bodies of 1,100 MB and 630 s without a byte.
httpRoute:  # for the Gateway API
  enabled: false
  host: ""
  parentRefs: []  # your Gateway, as [{name: public, namespace: gateways}]

ingress:
  enabled: false
  className: ""  # by default, the cluster's
  host: ""
  tlsSecret: ""
  annotations: {}

# Only the API's port is open to others: NIXL has no authentication, and reaches the KV caches.
networkPolicy:
  enabled: true
  clients: []  # peers that may call the API, the ingress controller and Prometheus among them; by default, all
  operator:    # peers from which KubeRay calls
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}

monitoring:
  enabled: false  # a PodMonitor and a PrometheusRule for the Prometheus operator, and a dashboard for Grafana's sidecar
  labels: {}      # by which your Prometheus selects the first two

env: {}  # for every pod
volumes: []
volumeMounts: []
podAnnotations: {}
serviceAccountName: ""
