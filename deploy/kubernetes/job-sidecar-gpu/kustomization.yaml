# What GPUs add to the sidecar. A device plugin gives each GPU to one container only, so the two
# share a claim of NVIDIA's DRA driver instead (Kubernetes 1.34).
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../job-sidecar
  - claim.yaml
images:
  - {name: gradbus, newName: gradbus-gpu}
patches:
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: ddp}
      spec:
        template:
          spec:
            # For CUDA's IPC handles. A pod's containers share their IPC namespace anyway.
            shareProcessNamespace: true
            resourceClaims:
              - {name: gpus, resourceClaimTemplateName: ddp-gpus}
            initContainers:
              - name: gradbusd
                env:
                  - {name: GRADBUS_REQUIRE_GPU, value: "true"}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
                resources:
                  claims: [{name: gpus}]
                  requests: {memory: 2Gi}
                  limits: {memory: 8Gi}
            containers:
              - name: trainer
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
                resources:
                  claims: [{name: gpus}]
            volumes:
              # NCCL takes 34 MB there for each GPU of each communicator that spans nodes, and a
              # pod's own has 64 MiB.
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 2Gi}
