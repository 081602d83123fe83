# The example job with a daemon in each pod. It meets the "restricted" Pod Security Standard.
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
            initContainers:
              - name: gradbusd
                image: gradbus
                # It starts before the trainer, and is stopped after it.
                restartPolicy: Always
                args: [--metrics-address=:9464, --log-format=json, --drain-timeout=20s]
                ports:
                  - {name: metrics, containerPort: 9464}
                resources:
                  requests: {cpu: "2", memory: 256Mi}
                  limits: {cpu: "2", memory: 1Gi}
                startupProbe:
                  exec:
                    command: [gradbus, status, --ready]
                  periodSeconds: 1
                  timeoutSeconds: 5
                  failureThreshold: 60
                livenessProbe:
                  exec:
                    command: [gradbus, status]
                  periodSeconds: 20
                  timeoutSeconds: 15
                securityContext:
                  runAsUser: 47474
                  runAsGroup: 47474
                  allowPrivilegeEscalation: false
                  readOnlyRootFilesystem: true
                  capabilities: {drop: [ALL]}
                volumeMounts:
                  - {name: gradbus, mountPath: /run/gradbus}
            containers:
              - name: trainer
                env:
                  - {name: GRADBUS_SOCKET, value: /run/gradbus/gradbusd.sock}
                volumeMounts:
                  - {name: gradbus, mountPath: /run/gradbus, readOnly: true}
            volumes:
              - name: gradbus
                emptyDir: {}
