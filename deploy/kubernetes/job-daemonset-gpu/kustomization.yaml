# What a job with GPUs adds, on the GPU DaemonSet's daemons.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../job-daemonset
patches:
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: ddp}
      spec:
        template:
          spec:
            runtimeClassName: nvidia
            # For CUDA's IPC handles.
            hostIPC: true
            hostPID: true
            containers:
              - name: trainer
                resources:
                  limits: {nvidia.com/gpu: 2}
