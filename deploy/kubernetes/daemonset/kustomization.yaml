# One daemon on each node, for every pod that mounts /run/gradbus. Host memory only.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gradbus
resources:
  - namespace.yaml
  - daemonset.yaml
configMapGenerator:
  - name: gradbusd
    files:
      - gradbusd.yaml
    options:
      # A new name would restart the daemons; `gradbus config reload` disturbs no job.
      disableNameSuffixHash: true
