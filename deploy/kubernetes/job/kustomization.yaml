# An example job of two pods. As it stands, each pod's first rank starts a private daemon.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
