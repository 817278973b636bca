# Made from the chart by `cargo xtask manifests`. Change the chart, not this file.
# Optional, beside controller.yaml. See docs/surge.md and docs/traffic.md.
#  - A drain starts one more pod first for a Deployment whose pods have node-watcher/surge: "true".
#  - Traffic leaves before a pod is deleted, where it or its namespace has the label
#    node-watcher/drain-traffic: "true".
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-watcher-zero-downtime
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces, persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets/status]
    verbs: [patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [node-watcher]
    verbs: [get, update]
---
# There is no such resource. A node checks for this right to learn that this file is applied.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-watcher-surges
rules:
  - apiGroups: [node-watcher]
    resources: [surges]
    verbs: [request]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-watcher-zero-downtime
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-watcher-zero-downtime}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: node-watcher }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-watcher-surges
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-watcher-surges}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
apiVersion: v1
kind: Service
metadata: {name: webhook, namespace: node-watcher }
spec:
  selector: {app: node-watcher-controller}
  ports: [{port: 9919}]
---
# The controller fills in each caBundle and path. Whoever can read the path can have a pod made unready.
# Every webhook fails open.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: node-watcher
webhooks:
  - name: namespaces.deletions.node-watcher.invalid
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}]
    namespaceSelector:
      matchLabels: {node-watcher/drain-traffic: "true"}
    objectSelector:
      matchExpressions: [{key: node-watcher/drain-traffic, operator: NotIn, values: ["true", "false"]}]
    matchConditions: &not-yet-deleted
      - {name: not-yet-deleted, expression: "!request.dryRun && !has(oldObject.metadata.deletionTimestamp)"}
    timeoutSeconds: 30
    <<: &common
      clientConfig:
        service: {namespace: node-watcher, name: webhook, port: 9919}
      admissionReviewVersions: [v1]
      failurePolicy: Ignore
      sideEffects: NoneOnDryRun
  - name: pods.deletions.node-watcher.invalid
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}]
    objectSelector:
      matchLabels: {node-watcher/drain-traffic: "true"}
    matchConditions: *not-yet-deleted
    timeoutSeconds: 30
    <<: *common
  # An eviction has no labels to select by.
  - name: evictions.node-watcher.invalid
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}]
    matchConditions:
      - name: is-real-or-our-question
        expression: >-
          !request.dryRun || has(object.metadata.annotations) && 'node-watcher/would-be-held' in object.metadata.annotations
    timeoutSeconds: 10
    <<: *common
  # Keeps kubelet from making a held pod Ready again.
  - name: readiness.node-watcher.invalid
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}]
    objectSelector:
      matchLabels: {node-watcher/held: "true"}
    matchConditions:
      - name: is-ready
        expression: >-
          !has(oldObject.metadata.deletionTimestamp) && has(object.status.conditions) &&
          object.status.conditions.exists(it, it.type == 'Ready' && it.status == 'True')
    timeoutSeconds: 3
    <<: *common
---
# RBAC cannot limit a patch to a pod's metadata, or an update to a webhook's certificates. This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-watcher-controller
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [validatingwebhookconfigurations]
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:node-watcher:controller'
  validations:
    - message: node-watcher's controller may not change a pod's spec
      expression: request.kind.kind != 'Pod' || dyn(object).spec == dyn(oldObject).spec
    - message: node-watcher's controller may change only its webhooks' certificates and path
      expression: >-
        request.kind.kind == 'Pod' || dyn(object).webhooks.map(w, [w.name, w.rules, w.failurePolicy,
        w.namespaceSelector, w.objectSelector, dyn(w.?matchConditions.orValue([])), w.clientConfig.service.namespace, w.clientConfig.service.name])
        == dyn(oldObject).webhooks.map(w, [w.name, w.rules, w.failurePolicy,
        w.namespaceSelector, w.objectSelector, dyn(w.?matchConditions.orValue([])), w.clientConfig.service.namespace, w.clientConfig.service.name])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-watcher-controller
spec:
  policyName: node-watcher-controller
  validationActions: [Deny]
