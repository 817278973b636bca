{{- define "node-watcher.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "node-watcher.controllerImage" -}}
{{ include "node-watcher.image" . }}{{ if dig "fence" "agent" "" .Values.controller.config }}-fence-agents{{ end }}
{{- end }}

{{- define "node-watcher.pullSecrets" -}}
imagePullSecrets: [{{ range $index, $name := .Values.image.pullSecrets }}{{ if $index }}, {{ end }}{name: {{ quote $name }}}{{ end }}]
{{- end }}

{{- define "node-watcher.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes a prefix and a table, and writes one dotted key a line. toToml would write 3 as 3.0. */}}
{{- define "node-watcher.toml" -}}
{{- $prefix := first . }}
{{- range $key, $value := last . }}
{{- $name := print $prefix (ternary $key (toJson $key) (regexMatch "^[A-Za-z0-9_-]+$" $key)) }}
{{- if kindIs "map" $value }}
{{- include "node-watcher.toml" (list (print $name ".") $value) }}
{{- else if not (kindIs "invalid" $value) }}
{{ $name }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "node-watcher.daemonConfig" -}}
{{- $config := mergeOverwrite (deepCopy .Values.config) (dict "orchestrator" (dict "kind" "kubernetes")) }}
{{- if .Values.observe }}
{{- $config = mergeOverwrite $config (dict "shutdown" (dict "mode" "observe")) }}
{{- end -}}
# Written by node-watcher's chart. A later file in this directory overrides it.
{{- include "node-watcher.toml" (list "" $config) }}
{{- end }}

{{- define "node-watcher.controllerConfig" -}}
{{- $ports := dict "listen" "0.0.0.0:9918" "webhook_listen" "0.0.0.0:9919" }}
{{- include "node-watcher.toml" (list "controller." (mergeOverwrite (deepCopy .Values.controller.config) $ports)) | trim }}
{{- end }}
