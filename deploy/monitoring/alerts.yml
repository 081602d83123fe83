groups:
  - name: gradbus
    rules:
      - alert: GradbusDown
        expr: up{job="gradbusd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "gradbusd on {{ $labels.instance }} does not answer; read its log"
      - alert: GradbusGpuFailed
        expr: gradbus_gpu_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "gradbusd on {{ $labels.instance }} cannot use {{ $labels.gpu }}; restart it"
      - alert: GradbusGroupStalled
        expr: gradbus_longest_wait_seconds > 120
        labels: {severity: warning}
        annotations:
          summary: "A group on {{ $labels.instance }} has waited for two minutes; run gradbus why"
      - alert: GradbusGroupsFail
        expr: increase(gradbus_failures_total{cause!="aborted"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Groups on {{ $labels.instance }} fail with {{ $labels.cause }}; run gradbus why"
      - alert: GradbusStraggler
        expr: rate(gradbus_rank_late_seconds_total[5m]) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.job_id }} on {{ $labels.instance }} spends over a quarter of its time
            waiting for rank {{ $labels.rank }}
      # Loss scaling overflows now and then by design, so only a lasting rate counts.
      - alert: GradbusNonFiniteGradients
        expr: rate(gradbus_rank_nonfinite_gradients_total[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of job {{ $labels.job_id }} on {{ $labels.instance }} keeps
            handing in NaNs or infinities
      - alert: GradbusConfigRefused
        expr: gradbus_config_reload_failed == 1
        labels: {severity: warning}
        annotations:
          summary: "gradbusd on {{ $labels.instance }} would not start again; run gradbus doctor"
      - alert: GradbusLeftDraining
        expr: gradbus_draining == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "gradbusd on {{ $labels.instance }} has refused new jobs for an hour"
