{{- with .Values.monitoring }}
{{- if .podMonitor }}
{{- range $app, $job := dict "node-watcher-agent" "node-watcher" "node-watcher-controller" "node-watcher-controller" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: {{ $app }}, namespace: {{ $.Release.Namespace }}, labels: {{ toJson $.Values.monitoring.labels }} }
spec:
  selector:
    matchLabels: {app: {{ $app }} }
  podMetricsEndpoints:
    - port: metrics
      # The alerts and the dashboard go by these two labels.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $job }} }
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- end }}
{{- if .alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: node-watcher, namespace: {{ $.Release.Namespace }}, labels: {{ toJson .labels }} }
spec:
  {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: dashboard
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (deepCopy .labels) (dict "grafana_dashboard" "1") | toJson }}
data:
  node-watcher.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
