# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: sidelight_aggregator_info, values: 1x30}
      - {series: sidelight_aggregator_store_failing, values: 0x10 1x20}
      - {series: sidelight_agents_expected, values: 10x30}
      - {series: sidelight_agents_reporting, values: 10x10 5x20}
      - {series: sidelight_sidecar_errors, values: 0x10 1x20}
      - {series: sidelight_sidecar_dropped_runs_total, values: 4x20 5x10}
      - {series: sidelight_crash_loop_failures, values: _x10 3x20}
      - {series: sidelight_app_oom_kills_total, values: 1x20 2x10}
      - {series: sidelight_app_cpu_periods_total, values: 0+600x30}
      - {series: sidelight_app_cpu_throttled_periods_total, values: 0x9 0+400x20}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 9m, exp_samples: []}
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 29m
        exp_samples: [{labels: "{}", value: 7}]
      - expr: count(ALERTS{alertstate="firing", alertname="SidelightDown"})
        eval_time: 45m
        exp_samples: [{labels: "{}", value: 1}]
  # The first kill of a new app fires for 15 minutes. An old kill and a new app with none do not.
  - interval: 1m
    input_series:
      - {series: 'sidelight_aggregator_info{job="j", instance="i", version="1"}', values: 1x40}
      - {series: 'sidelight_app_oom_kills_total{job="j", instance="i", app="new"}', values: _x5 1x35}
      - {series: 'sidelight_app_oom_kills_total{job="j", instance="i", app="old"}', values: 1x40}
      - {series: 'sidelight_app_oom_kills_total{job="j", instance="i", app="well"}', values: _x5 0x35}
    promql_expr_test:
      - expr: count by (app) (ALERTS{alertstate="firing", alertname="MesosAppOutOfMemory"})
        eval_time: 6m
        exp_samples: [{labels: '{app="new"}', value: 1}]
      - {expr: count(ALERTS), eval_time: 22m, exp_samples: []}
  # A nightly job's one failure, which two aggregators export, is one alert for an hour.
  - interval: 1m
    input_series:
      - {series: sidelight_aggregator_info, values: 1x90}
      - {series: 'sidelight_app_last_failure_timestamp_seconds{instance="a", app="nightly"}', values: _x10 590x80}
      - {series: 'sidelight_app_last_failure_timestamp_seconds{instance="b", app="nightly"}', values: _x10 590x80}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 9m, exp_samples: []}
      - expr: count by (app) (ALERTS{alertstate="firing", alertname="MesosTaskFailed"})
        eval_time: 11m
        exp_samples: [{labels: '{app="nightly"}', value: 1}]
      - {expr: count(ALERTS), eval_time: 71m, exp_samples: []}
