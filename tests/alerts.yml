# For 'promtool test rules'.
rule_files: [../slurm_nvl/site/files/prometheus-rules.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'nvl_last_pass_timestamp_seconds', values: '0+60x180 10800x20'}
      - {series: 'nvl_breaker_tripped', values: '0x9 1x200'}
      - {series: 'nvl_paused', values: '0x9 1x200'}
      - {series: 'nvl_observe_only', values: '0x200'}
      - {series: 'nvl_oldest_recovery_seconds', values: '0x9 150x200'}
      - {series: 'nvl_steps_total{action="Drain",outcome="failed"}', values: '0x9 0+1x200'}
      - {series: 'nvl_fragmentation_ratio', values: '0x9 1x200'}
      - {series: 'nvl_waiting_jobs', values: '3x200'}
      - {series: 'nvl_nodes{rack="a",use="free"}', values: '40x200'}
      - {series: 'nvl_rack_has_spare{rack="a"}', values: '1x9 0x200'}
      - {series: 'nvl_nodes{rack="a",use="drained"}', values: '0x9 2x200'}
      - {series: 'nvl_rack_has_spare{rack="b"}', values: '0x200'}
      - {series: 'nvl_nodes{rack="b",use="drained"}', values: '1x200'}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 5m, exp_samples: []}
      - expr: count by (alertname, rack) (ALERTS{alertstate="firing"})
        eval_time: 195m
        exp_samples:
          - {labels: '{alertname="NvlDaemonSilent"}', value: 1}
          - {labels: '{alertname="NvlBreakerTripped"}', value: 1}
          - {labels: '{alertname="NvlRecoverySlow"}', value: 1}
          - {labels: '{alertname="NvlRackOutOfSpares",rack="a"}', value: 1}
          - {labels: '{alertname="NvlStepsFailing"}', value: 1}
          - {labels: '{alertname="NvlFragmented"}', value: 1}
