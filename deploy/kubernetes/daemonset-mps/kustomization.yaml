# The GPU DaemonSet as a client of the node's MPS daemon, whose pipes are in /run/nvidia/mps.
# Trainers need the same variable and mount, and the same user: 47474.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../daemonset-gpu
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: gradbusd, namespace: gradbus}
      spec:
        template:
          spec:
            containers:
              - name: gradbusd
                env:
                  - {name: CUDA_MPS_PIPE_DIRECTORY, value: /run/nvidia/mps}
                volumeMounts:
                  - {name: mps, mountPath: /run/nvidia/mps}
            volumes:
              - name: mps
                hostPath: {path: /run/nvidia/mps, type: Directory}
