# Prometheus alert rules. Each has an entry in docs/troubleshooting.md.
groups:
  - name: node-watcher
    rules:
      - alert: NodeWatcherDown
        expr: up{job="node-watcher"} == 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: 'node-watcher on {{ $labels.instance }} cannot be scraped'
          runbook: docs/troubleshooting.md#nodewatcherdown
      - alert: NodeWatcherNotProtecting
        expr: node_watcher_hold_state{state=~"unarmed|bypassed|observing"} == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: 'A shutdown of {{ $labels.instance }} will not be held: it is {{ $labels.state }}'
          runbook: docs/troubleshooting.md#nodewatchernotprotecting
      - alert: NodeWatcherVolumeFreedWhileHeld
        expr: node_watcher_freed_while_held_volumes > 0
        labels:
          severity: critical
        annotations:
          summary: 'The orchestrator has freed a volume that {{ $labels.instance }} still uses'
          runbook: docs/troubleshooting.md#nodewatchervolumefreedwhileheld
      - alert: NodeWatcherFactsLost
        expr: increase(node_watcher_events_total{event="fact-lost"}[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} cannot write its facts'
          runbook: docs/troubleshooting.md#nodewatcherfactslost
      - alert: NodeWatcherStoragePathLost
        expr: node_watcher_unreachable_volumes > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} cannot reach the server of a mounted volume'
          runbook: docs/troubleshooting.md#nodewatcherstoragepathlost
      - alert: NodeWatcherResumeFailed
        expr: node_watcher_drain_phase{phase="resume-failed"} == 1
        labels:
          severity: critical
        annotations:
          summary: 'The drain of {{ $labels.instance }} could not be undone'
          runbook: docs/troubleshooting.md#nodewatcherresumefailed
      - alert: NodeWatcherStopUnitInactive
        expr: node_watcher_stop_unit_active == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'A shutdown of {{ $labels.instance }} that skips logind will not be held'
          runbook: docs/troubleshooting.md#nodewatcherstopunitinactive
      - alert: NodeWatcherDrainBlocked
        expr: node_watcher_drain_phase{phase="draining"} == 1 and ignoring (phase) node_watcher_drain_remaining_seconds < 60
        for: 30s
        labels:
          severity: warning
        annotations:
          summary: 'The drain of {{ $labels.instance }} is about to run out of time'
          runbook: docs/troubleshooting.md#nodewatcherdrainblocked
      - alert: NodeWatcherUncleanShutdown
        expr: node_watcher_previous_shutdown{outcome!~"drained|observed"} == 1 and ignoring (outcome) node_watcher_uptime_seconds < 3600
        labels:
          severity: warning
        annotations:
          summary: 'The last shutdown of {{ $labels.instance }} ended as {{ $labels.outcome }}'
          runbook: docs/troubleshooting.md#nodewatcheruncleanshutdown
      - alert: NodeWatcherFactsUndelivered
        expr: node_watcher_undelivered_facts > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} cannot deliver its facts'
          runbook: docs/troubleshooting.md#nodewatcherfactsundelivered
      - alert: NodeWatcherDegraded
        expr: node_watcher_problems > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: 'node-watcher on {{ $labels.instance }} reports a problem'
          runbook: docs/troubleshooting.md#nodewatcherdegraded
      - alert: NodeWatcherFenceStorm
        expr: node_watcher_controller_fence_storm > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: 'Too many nodes are silent for any to be fenced'
          runbook: docs/troubleshooting.md#nodewatcherfencestorm
      - alert: NodeWatcherFenceRefused
        expr: node_watcher_controller_fence_refused_nodes > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: 'A silent node has volumes to move, and cannot be fenced'
          runbook: docs/troubleshooting.md#nodewatcherfencerefused
      - alert: NodeWatcherFenceCheckFailed
        expr: node_watcher_controller_fence_failed_checks > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'The fence agent fails for some node'
          runbook: docs/troubleshooting.md#nodewatcherfencecheckfailed
