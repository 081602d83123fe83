# The DaemonSet on GPU nodes. It sees every GPU, and takes none from the scheduler.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../daemonset
images:
  - {name: gradbus, newName: gradbus-gpu}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: gradbusd, namespace: gradbus}
      spec:
        template:
          spec:
            runtimeClassName: nvidia
            # For CUDA's IPC handles.
            hostIPC: true
            hostPID: true
            nodeSelector: {nvidia.com/gpu.present: "true"}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: gradbusd
                env:
                  - {name: NVIDIA_VISIBLE_DEVICES, value: all}
                  - {name: GRADBUS_REQUIRE_GPU, value: "true"}
                volumeMounts:
                  - {name: all-gpus, mountPath: /var/run/nvidia-container-devices/all}
                resources:
                  requests: {memory: 4Gi}
                  limits: {memory: 16Gi}
            volumes:
              # A hardened NVIDIA runtime ignores the variable above, and takes this mount instead.
              - name: all-gpus
                hostPath: {path: /dev/null, type: CharDevice}
