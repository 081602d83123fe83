# The GPU DaemonSet as a client of the MPS daemon of NVIDIA's device plugin, which sets the trainers
# up the same way. They need the daemon's user, 47474. Under MPS a killed trainer can hang or
# corrupt every process on its GPU, the daemon too.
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
                  - {name: CUDA_MPS_PIPE_DIRECTORY, value: /mps/nvidia.com/gpu/pipe}
                volumeMounts:
                  - {name: mps-pipes, mountPath: /mps/nvidia.com/gpu/pipe}
                  - {name: mps-shm, mountPath: /dev/shm}
            volumes:
              # The folder is named after the resource that is shared.
              - name: mps-pipes
                hostPath: {path: /run/nvidia/mps/nvidia.com/gpu/pipe, type: Directory}
              - name: mps-shm
                hostPath: {path: /run/nvidia/mps/shm, type: Directory}
