# The example job on the DaemonSet's daemons.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../job
patches:
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: ddp}
      spec:
        template:
          spec:
            containers:
              - name: trainer
                env:
                  # Fail without the node's daemon, rather than start a private one.
                  - {name: GRADBUS_SOCKET, value: /run/gradbus/gradbusd.sock}
                volumeMounts:
                  - {name: gradbus, mountPath: /run/gradbus, readOnly: true}
            volumes:
              - name: gradbus
                hostPath: {path: /run/gradbus, type: Directory}
