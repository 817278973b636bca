{{- if .Values.replacements }}
# Optional: lets a drain wait until replacements are Ready, and a dry run look for room.
# It shows every pod's spec and every Node to every node, which the Node authoriser otherwise prevents.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-watcher-replacements
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list]
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-watcher-replacements
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-watcher-replacements}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
{{- end }}
