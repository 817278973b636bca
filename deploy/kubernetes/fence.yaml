# Made from the chart by `cargo xtask manifests`. Change the chart, not this file.
# The further rights of a controller that has [controller.fence].
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-watcher-fence
rules:
  # Those of a node that is proven off or evacuated.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  # To tell whether a node has a single-writer volume.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  # The nodes' heartbeats.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-watcher-fence
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-watcher-fence}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: node-watcher }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fence
  namespace: node-watcher
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [node-watcher-fences]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fence
  namespace: node-watcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fence}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: node-watcher }
