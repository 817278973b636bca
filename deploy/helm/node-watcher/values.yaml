# `cargo xtask image` builds the image. Push it to a registry of yours, and name it here.
image:
  repository: node-watcher
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Hold nothing and change nothing, and log what would have been done.
observe: false

# The daemon's configuration, by section and key, as in docs/configuration.md. For example:
#   cloud: {provider: aws}
#   shutdown: {deadline: 2m}
config: {}

agent:
  # The program goes into the first of these that can be written and run from.
  programDirs: [/usr/local/bin, /opt/bin, /home/kubernetes/bin]
  nodeSelector: {kubernetes.io/os: linux}
  resources:
    requests: {cpu: 5m, memory: 32Mi}

controller:
  replicas: 2
  # The keys of the section [controller]. For example:
  #   fence: {agent: fence_ipmilan}
  config: {}
  # With fence.agent, the Secret whose key devices.toml has the agent's options.
  fenceSecret: fence-devices
  # Another image, for a power command that needs tools. Empty means the one above; with fence.agent,
  # its tag gains "-fence-agents", which is what `cargo xtask image --fence-agents` builds.
  image: ""
  nodeSelector: {kubernetes.io/os: linux}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# Surges, and the webhook that has traffic leave before a pod is deleted. Workloads still have to opt in.
zeroDowntime: true

# Lets a drain wait for replacements, and a dry run look for room. It shows every pod's spec to every node.
replacements: false

# The role of `node-watcher roll`, for the group node-watcher:roll.
rollRole: false

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # Further labels for all three, by which Prometheus or Grafana selects them.
  labels: {}

# For `cargo xtask manifests`: include the Namespace.
plainManifests: false
