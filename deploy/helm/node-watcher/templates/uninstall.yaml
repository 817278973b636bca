apiVersion: v1
kind: ServiceAccount
metadata: {name: uninstall, namespace: {{ .Release.Namespace }} }
---
# Has each agent take the daemon off its host, before the agents themselves are deleted.
apiVersion: batch/v1
kind: Job
metadata:
  name: uninstall
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      {{- include "node-watcher.pullSecrets" . | nindent 6 }}
      serviceAccountName: uninstall
      restartPolicy: Never
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      containers:
        - name: uninstall
          image: {{ include "node-watcher.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [kubectl, uninstall, "--namespace={{ .Release.Namespace }}"]
          {{- include "node-watcher.unprivileged" . | nindent 10 }}
