# For promtool: each alert fires for the sick instance, and not for the healthy one.
rule_files: [../../../deploy/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="gradbusd",instance="healthy"}'
        values: 1+0x70
      - series: 'up{job="gradbusd",instance="sick"}'
        values: 0+0x70
      - series: 'gradbus_gpu_failed{gpu="GPU-1",instance="healthy"}'
        values: 0+0x70
      - series: 'gradbus_gpu_failed{gpu="GPU-1",instance="sick"}'
        values: 1+0x70
      - series: 'gradbus_longest_wait_seconds{instance="healthy"}'
        values: 30+0x70
      - series: 'gradbus_longest_wait_seconds{instance="sick"}'
        values: 0+60x70
      - series: 'gradbus_failures_total{cause="rank_lost",instance="healthy"}'
        values: 3+0x70
      - series: 'gradbus_failures_total{cause="rank_lost",instance="sick"}'
        values: 0+0x60 1+0x9
      - series: 'gradbus_rank_late_seconds_total{job_id="7",rank="2",instance="healthy"}'
        values: 0+6x70
      - series: 'gradbus_rank_late_seconds_total{job_id="7",rank="2",instance="sick"}'
        values: 0+30x70
      - series: 'gradbus_rank_nonfinite_gradients_total{job_id="7",rank="2",instance="healthy"}'
        values: 0+0x63 1+0x6
      - series: 'gradbus_rank_nonfinite_gradients_total{job_id="7",rank="2",instance="sick"}'
        values: 0+5x70
      - series: 'gradbus_config_reload_failed{instance="healthy"}'
        values: 0+0x70
      - series: 'gradbus_config_reload_failed{instance="sick"}'
        values: 1+0x70
      - series: 'gradbus_draining{instance="healthy"}'
        values: 0+0x40 1+0x29
      - series: 'gradbus_draining{instance="sick"}'
        values: 1+0x70
    alert_rule_test:
      - alertname: GradbusDown
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: sick, severity: critical, job: gradbusd}
            exp_annotations:
              summary: gradbusd on sick does not answer; read its log
      - alertname: GradbusGpuFailed
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: sick, severity: critical, gpu: GPU-1}
            exp_annotations:
              summary: gradbusd on sick cannot use GPU-1; restart it
      - alertname: GradbusGroupStalled
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: A group on sick has waited for two minutes; run gradbus why
      - alertname: GradbusGroupsFail
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning, cause: rank_lost}
            exp_annotations:
              summary: Groups on sick fail with rank_lost; run gradbus why
      - alertname: GradbusStraggler
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning, job_id: "7", rank: "2"}
            exp_annotations:
              summary: Job 7 on sick spends over a quarter of its time waiting for rank 2
      - alertname: GradbusNonFiniteGradients
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning, job_id: "7", rank: "2"}
            exp_annotations:
              summary: Rank 2 of job 7 on sick keeps handing in NaNs or infinities
      - alertname: GradbusConfigRefused
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: gradbusd on sick would not start again; run gradbus doctor
      - alertname: GradbusLeftDraining
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: gradbusd on sick has refused new jobs for an hour
