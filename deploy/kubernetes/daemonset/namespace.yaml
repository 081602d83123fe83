apiVersion: v1
kind: Namespace
metadata:
  name: gradbus
  labels:
    # No stricter level allows a hostPath volume.
    pod-security.kubernetes.io/enforce: privileged
