# The controller. Put your name for the image below.
{{- if .Values.plainManifests }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace }}
---
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: controller
  namespace: {{ .Release.Namespace }}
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
  - {kind: ServiceAccount, name: controller, namespace: {{ .Release.Namespace }} }
---
# Whoever can write ConfigMaps in this namespace can enrol a key.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: controller
  namespace: {{ .Release.Namespace }}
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
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: controller}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: {{ .Release.Namespace }} }
{{- $rolls := lookup "v1" "ConfigMap" "kube-system" "node-watcher-roll" }}
{{- if or (not $rolls) (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $rolls) }}
---
# The state of all rolls. It is made here, because the right to create cannot be limited to one name.
apiVersion: v1
kind: ConfigMap
metadata: {name: node-watcher-roll, namespace: kube-system}
{{- end }}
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
  - {kind: ServiceAccount, name: controller, namespace: {{ .Release.Namespace }} }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: config
  namespace: {{ .Release.Namespace }}
data:
  config.toml: |
    {{- include "node-watcher.controllerConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: controller
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.controller.replicas }}
  # A third would find no node in a cluster of two.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: node-watcher-controller}
  template:
    metadata:
      labels: {app: node-watcher-controller}
      annotations: {checksum/config: {{ include "node-watcher.controllerConfig" . | sha256sum | quote }} }
    spec:
      {{- include "node-watcher.pullSecrets" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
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
          image: {{ .Values.controller.image | default (include "node-watcher.controllerImage" .) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          resources: {{ toJson .Values.controller.resources }}
          args: [controller]
          ports:
            - {name: metrics, containerPort: 9918}
            - {name: webhook, containerPort: 9919}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          {{- include "node-watcher.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/node-watcher, readOnly: true}
            {{- if dig "fence" "agent" "" .Values.controller.config }}
            - {name: devices, mountPath: /etc/node-watcher-fence, readOnly: true}
            {{- end }}
          # The providers' tools need somewhere to write. An emptyDir would make `node-watcher drain` refuse.
          env:
            - {name: HOME, value: /dev/shm}
            - {name: TMPDIR, value: /dev/shm}
      volumes:
        - {name: config, configMap: {name: config}}
        {{- if dig "fence" "agent" "" .Values.controller.config }}
        - {name: devices, secret: {secretName: {{ .Values.controller.fenceSecret | quote }} }}
        {{- end }}
---
# GKE admits the two critical priority classes outside kube-system only under a quota.
apiVersion: v1
kind: ResourceQuota
metadata: {name: critical-pods, namespace: {{ .Release.Namespace }} }
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
