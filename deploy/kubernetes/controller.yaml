# node-watcher controller. Build its image with deploy/Containerfile, and put your name for it below.
apiVersion: v1
kind: Namespace
metadata:
  name: node-watcher
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: controller
  namespace: node-watcher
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
  - {kind: ServiceAccount, name: controller, namespace: node-watcher}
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
kind: RoleBinding
metadata:
  name: controller
  namespace: node-watcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: controller}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: node-watcher}
---
# The state of all rolls. It is made here, because the right to create cannot be limited to one name.
apiVersion: v1
kind: ConfigMap
metadata: {name: node-watcher-roll, namespace: kube-system}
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
metadata: {name: node-watcher-controller, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: node-watcher-controller}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: node-watcher}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: config
  namespace: node-watcher
data:
  config.toml: |
    [controller]
    listen = "0.0.0.0:9918"
    webhook_listen = "0.0.0.0:9919"
    # power_command = ["/usr/local/bin/power-state"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: controller
  namespace: node-watcher
spec:
  replicas: 2
  selector:
    matchLabels: {app: node-watcher-controller}
  template:
    metadata:
      labels: {app: node-watcher-controller}
    spec:
      serviceAccountName: controller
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
          image: node-watcher:0.1.0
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
