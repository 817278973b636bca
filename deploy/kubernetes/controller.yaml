# Made from the chart by `cargo xtask manifests`. Change the chart, not this file.
# The controller. Put your name for the image below.
apiVersion: v1
kind: Namespace
metadata:
  name: node-watcher
---
# GKE admits the two critical priority classes outside kube-system only under a quota.
apiVersion: v1
kind: ResourceQuota
metadata: {name: critical-pods, namespace: node-watcher }
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: controller
  namespace: node-watcher
---
# The state of all rolls. It is made here, because the right to create cannot be limited to one name.
apiVersion: v1
kind: ConfigMap
metadata: {name: node-watcher-roll, namespace: kube-system}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: config
  namespace: node-watcher
data:
  config.toml: |
    controller.listen = "0.0.0.0:9918"
    controller.webhook_listen = "0.0.0.0:9919"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-watcher-controller
rules:
  # create and delete are only for the stand-in of a deleted node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch, create, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
  # To see that all is healthy after a reboot.
  - apiGroups: [apps]
    resources: [daemonsets, deployments, replicasets, statefulsets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-watcher-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-watcher-controller}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: node-watcher }
---
# Whoever can write ConfigMaps in this namespace can enrol a key.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: controller
  namespace: node-watcher
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, create, patch, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: node-watcher-controller, namespace: kube-system}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [node-watcher-roll]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: controller
  namespace: node-watcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: controller}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: node-watcher }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: node-watcher-controller, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: node-watcher-controller}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: node-watcher }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: controller
  namespace: node-watcher
spec:
  replicas: 2
  # A third would find no node in a cluster of two.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: node-watcher-controller}
  template:
    metadata:
      labels: {app: node-watcher-controller}
      annotations: {checksum/config: "57d77b30e3877568c3b121550eb5b1673f7d9bbd3b4251c736f217f52888fd8e" }
    spec:
      imagePullSecrets: []
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{"effect":"NoSchedule","key":"node-role.kubernetes.io/control-plane","operator":"Exists"}]
      serviceAccountName: controller
      terminationGracePeriodSeconds: 5
      priorityClassName: system-cluster-critical
      # One of the two has to outlive any one node.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: node-watcher-controller}
      containers:
        - name: controller
          image: "node-watcher:0.2.0"
          imagePullPolicy: IfNotPresent
          resources: {"requests":{"cpu":"10m","memory":"64Mi"}}
          args: [controller]
          ports:
            - {name: metrics, containerPort: 9918}
            - {name: webhook, containerPort: 9919}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/node-watcher, readOnly: true}
          # The providers' tools need somewhere to write. An emptyDir would make `node-watcher drain` refuse.
          env:
            - {name: HOME, value: /dev/shm}
            - {name: TMPDIR, value: /dev/shm}
      volumes:
        - {name: config, configMap: {name: config}}
