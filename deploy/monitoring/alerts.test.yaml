# For `promtool test rules`: each alert is silent at one time, and fires at another.
rule_files: [alerts.yaml]
evaluation_interval: 30s
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="node-watcher",instance="a"}', values: '1 0x40'}
    alert_rule_test:
      - {alertname: NodeWatcherDown, eval_time: 9m}
      - alertname: NodeWatcherDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, job: node-watcher, severity: critical}
            exp_annotations:
              summary: 'node-watcher on a cannot be scraped'
              runbook: docs/troubleshooting.md#nodewatcherdown
  - interval: 1m
    input_series:
      - {series: 'node_watcher_hold_state{instance="a",state="bypassed"}', values: '0 1x40'}
      - {series: 'node_watcher_hold_state{instance="b",state="armed"}', values: '1x40'}
    alert_rule_test:
      - {alertname: NodeWatcherNotProtecting, eval_time: 9m}
      - alertname: NodeWatcherNotProtecting
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, state: bypassed, severity: critical}
            exp_annotations:
              summary: 'A shutdown of a will not be held: it is bypassed'
              runbook: docs/troubleshooting.md#nodewatchernotprotecting
  - interval: 1m
    input_series:
      - {series: 'node_watcher_freed_while_held_volumes{instance="a"}', values: '0 0 1'}
    alert_rule_test:
      - {alertname: NodeWatcherVolumeFreedWhileHeld, eval_time: 1m}
      - alertname: NodeWatcherVolumeFreedWhileHeld
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: 'The orchestrator has freed a volume that a still uses'
              runbook: docs/troubleshooting.md#nodewatchervolumefreedwhileheld
  - interval: 1m
    input_series:
      - {series: 'node_watcher_events_total{instance="a",event="fact-lost"}', values: '0 0 0 1'}
    alert_rule_test:
      - {alertname: NodeWatcherFactsLost, eval_time: 2m}
      - alertname: NodeWatcherFactsLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, event: fact-lost, severity: critical}
            exp_annotations:
              summary: 'a cannot write its facts'
              runbook: docs/troubleshooting.md#nodewatcherfactslost
  - interval: 1m
    input_series:
      - {series: 'node_watcher_unreachable_volumes{instance="a"}', values: '0 1 1 1'}
    alert_rule_test:
      - {alertname: NodeWatcherStoragePathLost, eval_time: 1m}
      - alertname: NodeWatcherStoragePathLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: 'a cannot reach the server of a mounted volume'
              runbook: docs/troubleshooting.md#nodewatcherstoragepathlost
  - interval: 1m
    input_series:
      - {series: 'node_watcher_drain_phase{instance="a",phase="resume-failed"}', values: '0 0 1'}
    alert_rule_test:
      - {alertname: NodeWatcherResumeFailed, eval_time: 1m}
      - alertname: NodeWatcherResumeFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, phase: resume-failed, severity: critical}
            exp_annotations:
              summary: 'The drain of a could not be undone'
              runbook: docs/troubleshooting.md#nodewatcherresumefailed
  - interval: 1m
    input_series:
      - {series: 'node_watcher_stop_unit_active{instance="a"}', values: '0x40'}
    alert_rule_test:
      - {alertname: NodeWatcherStopUnitInactive, eval_time: 10m}
      - alertname: NodeWatcherStopUnitInactive
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 'A shutdown of a that skips logind will not be held'
              runbook: docs/troubleshooting.md#nodewatcherstopunitinactive
  - interval: 1m
    input_series:
      - {series: 'node_watcher_drain_phase{instance="a",phase="draining"}', values: '0 1 1 1 1'}
      - {series: 'node_watcher_drain_remaining_seconds{instance="a"}', values: '0 175 115 55 1'}
    alert_rule_test:
      - {alertname: NodeWatcherDrainBlocked, eval_time: 2m}
      - alertname: NodeWatcherDrainBlocked
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, phase: draining, severity: warning}
            exp_annotations:
              summary: 'The drain of a is about to run out of time'
              runbook: docs/troubleshooting.md#nodewatcherdrainblocked
  - interval: 1m
    input_series:
      - {series: 'node_watcher_previous_shutdown{instance="a",outcome="deadline"}', values: '1x90'}
      - {series: 'node_watcher_uptime_seconds{instance="a"}', values: '30+60x90'}
      - {series: 'node_watcher_previous_shutdown{instance="b",outcome="drained"}', values: '1x90'}
      - {series: 'node_watcher_uptime_seconds{instance="b"}', values: '30+60x90'}
    alert_rule_test:
      - {alertname: NodeWatcherUncleanShutdown, eval_time: 70m}
      - alertname: NodeWatcherUncleanShutdown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, outcome: deadline, severity: warning}
            exp_annotations:
              summary: 'The last shutdown of a ended as deadline'
              runbook: docs/troubleshooting.md#nodewatcheruncleanshutdown
  - interval: 1m
    input_series:
      - {series: 'node_watcher_undelivered_facts{instance="a"}', values: '0 2x40'}
    alert_rule_test:
      - {alertname: NodeWatcherFactsUndelivered, eval_time: 9m}
      - alertname: NodeWatcherFactsUndelivered
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 'a cannot deliver its facts'
              runbook: docs/troubleshooting.md#nodewatcherfactsundelivered
  - interval: 1m
    input_series:
      - {series: 'node_watcher_problems{instance="a"}', values: '0 1x40'}
    alert_rule_test:
      - {alertname: NodeWatcherDegraded, eval_time: 29m}
      - alertname: NodeWatcherDegraded
        eval_time: 32m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 'node-watcher on a reports a problem'
              runbook: docs/troubleshooting.md#nodewatcherdegraded
  - interval: 1m
    input_series:
      - {series: 'node_watcher_controller_fence_storm{instance="a"}', values: '0 0 1x40'}
    alert_rule_test:
      - {alertname: NodeWatcherFenceStorm, eval_time: 2m}
      - alertname: NodeWatcherFenceStorm
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: 'Too many nodes are silent for any to be fenced'
              runbook: docs/troubleshooting.md#nodewatcherfencestorm
  - interval: 1m
    input_series:
      - {series: 'node_watcher_controller_fence_refused_nodes{instance="a"}', values: '0 0 1x40'}
    alert_rule_test:
      - {alertname: NodeWatcherFenceRefused, eval_time: 2m}
      - alertname: NodeWatcherFenceRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: 'A silent node has volumes to move, and cannot be fenced'
              runbook: docs/troubleshooting.md#nodewatcherfencerefused
  - interval: 1m
    input_series:
      - {series: 'node_watcher_controller_fence_failed_checks{instance="a"}', values: '0 0 1x40'}
    alert_rule_test:
      - {alertname: NodeWatcherFenceCheckFailed, eval_time: 2m}
      - alertname: NodeWatcherFenceCheckFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 'The fence agent fails for some node'
              runbook: docs/troubleshooting.md#nodewatcherfencecheckfailed
