groups:
  - name: slurm-nvl
    rules:
      - alert: NvlDaemonSilent
        expr: time() - nvl_last_pass_timestamp_seconds > 300 or absent(nvl_last_pass_timestamp_seconds)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No job is being recovered. Run 'slurm-nvl doctor' on the controller.
      - alert: NvlBreakerTripped
        expr: nvl_breaker_tripped == 1
        labels: {severity: critical}
        annotations:
          summary: Too many nodes failed at once. Find the cause, then run 'slurm-nvl resume'.
      - alert: NvlLeftPaused
        expr: nvl_paused == 1 unless nvl_breaker_tripped == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: slurm-nvl has been paused for hours. Run 'slurm-nvl resume'.
      - alert: NvlRecoverySlow
        expr: nvl_oldest_recovery_seconds > 120
        labels: {severity: warning}
        annotations:
          summary: A job has waited two minutes for its restart. See 'slurm-nvl status'.
      - alert: NvlRackOutOfSpares
        expr: >-
          nvl_rack_has_spare == 0
          and sum without (use) (nvl_nodes{use="drained"}) > 1
          unless on () nvl_observe_only == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Rack {{ $labels.rack }} has no spare left. Repair its nodes first.
      - alert: NvlStepsFailing
        expr: sum without (action) (increase(nvl_steps_total{outcome="failed"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Slurm refuses the daemon's steps. See 'slurm-nvl events'.
      - alert: NvlFragmented
        expr: nvl_fragmentation_ratio == 1 and nvl_waiting_jobs > 0 and on () sum(nvl_nodes{use="free"}) >= 32
        for: 2h
        labels: {severity: info}
        annotations:
          summary: Jobs wait while free nodes lie scattered. See 'slurm-nvl defrag'.
