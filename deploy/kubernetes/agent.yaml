# Made from the chart by `cargo xtask manifests`. Change the chart, not this file.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: node-watcher-operator}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: node-watcher-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-watcher-operator}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "node-watcher:operators"}
  - {kind: ServiceAccount, name: uninstall, namespace: node-watcher }
---
# What `kubectl node-watcher` needs. Whoever has it can drain any node. It gives no shell.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: operator, namespace: node-watcher }
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [node-watcher-fences], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: operator, namespace: node-watcher }
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: operator}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "node-watcher:operators"}
  - {kind: ServiceAccount, name: uninstall, namespace: node-watcher }
---
# The agent installs the daemon on each host, where systemd runs it. Put your name for the image below.
# Deleting these objects changes nothing on the hosts. docs/helm.md says how to uninstall.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent, namespace: node-watcher }
spec:
  selector:
    matchLabels: {app: node-watcher-agent}
  # A host that refuses the change has a pod that is not Ready, which stops the rollout.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      # A mesh's proxy would pass other pods' connections on to the port for `kubectl node-watcher`.
      labels: {app: node-watcher-agent, sidecar.istio.io/inject: "false", istio.io/dataplane-mode: none}
      annotations:
        linkerd.io/inject: disabled
    spec:
      imagePullSecrets: []
      # Never hostNetwork: that port is safe only in a network namespace of its own.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 5
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{operator: Exists}]
      containers:
        - name: agent
          image: "node-watcher:0.2.0"
          imagePullPolicy: IfNotPresent
          resources: {"requests":{"cpu":"5m","memory":"32Mi"}}
          args:
            - agent
            # Not in a ConfigMap: the controller can write those, and hooks run as root.
            - |
              # Written by node-watcher's chart. A later file in this directory overrides it.
              orchestrator.kind = "kubernetes"
            - "--program-dir=/usr/local/bin"
            - "--program-dir=/opt/bin"
            - "--program-dir=/home/kubernetes/bin"
          ports:
            - {name: metrics, containerPort: 9916}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            failureThreshold: 2
            timeoutSeconds: 5
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
