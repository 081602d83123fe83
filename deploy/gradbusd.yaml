# A start for /etc/gradbus/gradbusd.yaml. `gradbusd --help` lists every key, and
# `gradbus config check FILE` checks a file.

drain-timeout: 1m
metrics-address: 127.0.0.1:9464
log-level: info
log-format: text

# Of each user.
max-clients: 1024
max-gpu-bytes: 8TiB

# For jobs of several nodes.
peer-timeout: 10s
# interface: eth0
# peer-port: 7474

# For GPUs on several nodes or without peer access, unless the loader finds NCCL by itself.
# nccl: /opt/nccl/lib/libnccl.so.2
