# Made from the chart by `cargo xtask manifests`. Change the chart, not this file.
# Made here, because the right to create cannot be limited to one name.
apiVersion: v1
kind: ConfigMap
metadata: {name: node-watcher-roll, namespace: kube-system}
---
# The least that `node-watcher roll` needs, for the members of the group node-watcher:roll.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-watcher-roll
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # Only for the dry run, to list the pods that cannot move.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [apps]
    resources: [daemonsets, deployments, replicasets, statefulsets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-watcher-roll
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-watcher-roll}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "node-watcher:roll"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: node-watcher-roll, namespace: kube-system}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [node-watcher-roll]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: node-watcher-roll, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: node-watcher-roll}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "node-watcher:roll"}
