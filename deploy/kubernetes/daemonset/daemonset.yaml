apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gradbusd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gradbusd
  # A restart fails the jobs that outlast drain-timeout, so it is left to the operator.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gradbusd
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      # A Service called gradbus-… would set variables that the daemon takes for settings.
      enableServiceLinks: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 315
      securityContext:
        runAsNonRoot: true
        runAsUser: 47474
        runAsGroup: 47474
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The kubelet creates the folder as root's.
        - name: own-folder
          image: gradbus
          command: [chown, "47474:47474", /run/gradbus]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: sockets, mountPath: /run/gradbus}
      containers:
        - name: gradbusd
          image: gradbus
          env:
            - name: GRADBUS_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: 9464}
          # It runs one thread for each CPU of its limit.
          resources:
            requests: {cpu: "4", memory: 512Mi}
            limits: {cpu: "4", memory: 2Gi}
          readinessProbe:
            exec:
              command: [gradbus, status, --ready]
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [gradbus, status]
            periodSeconds: 20
            timeoutSeconds: 15
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/gradbus}
            - {name: config, mountPath: /etc/gradbus, readOnly: true}
      volumes:
        - name: sockets
          hostPath: {path: /run/gradbus, type: DirectoryOrCreate}
        - name: config
          configMap: {name: gradbusd}
