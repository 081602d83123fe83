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
                resources:
                  claims: [{name: gpus}]
                  requests: {memory: 2Gi}
                  limits: {memory: 8Gi}
            containers:
              - name: trainer
                resources:
                  claims: [{name: gpus}]
