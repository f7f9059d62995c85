groups:
  - name: sidelight
    rules:
      - alert: SidelightDown
        expr: absent(sidelight_aggregator_info)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape any Sidelight aggregator.
      - alert: SidelightCannotStore
        expr: sidelight_aggregator_store_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The aggregator cannot commit. Sidecars hold their data until their spools fill.
      - alert: SidelightBlocksAway
        expr: sidelight_aggregator_blocks_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The aggregator cannot reach S3. Older data cannot be read, and PostgreSQL grows.
      - alert: SidelightCoverageLow
        expr: sidelight_agents_reporting / sidelight_agents_expected < 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of agents report. Run `sidelight doctor`.
      - alert: SidelightSidecarErrors
        expr: sidelight_sidecar_errors > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Figures or output of {{ $labels.hostname }} are missing. Run `sidelight doctor`.
      - alert: SidelightRunsDropped
        expr: increase(sidelight_sidecar_dropped_runs_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The spool on {{ $labels.hostname }} was full, and runs were lost.
      - alert: MesosCrashLoop
        expr: sidelight_crash_loop_failures > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }}{{ $labels.executor_id }} failed {{ $value }} times in ten minutes."
      - alert: MesosTaskFailed
        # A timestamp shows a new app's first failure, which no increase of a counter would.
        expr: time() - max without (instance) (sidelight_app_last_failure_timestamp_seconds) < 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }} of {{ $labels.framework }} failed ({{ $labels.cause }}). Run `sidelight runs --failed`."
      - alert: MesosAppOutOfMemory
        # An app's series can begin at 1, which is no increase. Such a series is missing from earlier scrapes.
        expr: |
          increase(sidelight_app_oom_kills_total[15m]) > 0
          or sidelight_app_oom_kills_total > 0
            and count_over_time(sidelight_app_oom_kills_total[15m]) < on (job, instance) group_left ()
              sum by (job, instance) (count_over_time(sidelight_aggregator_info[15m]))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }} of {{ $labels.framework }} was killed at its memory limit."
      - alert: MesosAppThrottled
        expr: rate(sidelight_app_cpu_throttled_periods_total[5m]) / rate(sidelight_app_cpu_periods_total[5m]) > 0.25
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.app }} is held back in {{ $value | humanizePercentage }} of its CPU periods."
