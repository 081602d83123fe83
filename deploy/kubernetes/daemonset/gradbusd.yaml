# Keep it under the pod's terminationGracePeriodSeconds.
drain-timeout: 5m
metrics-address: :9464
log-format: json
