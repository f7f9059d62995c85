apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sidelight-sidecar
  namespace: sidelight
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sidelight-sidecar}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sidelight-sidecar}
    spec:
      nodeSelector: {mesos-agent: "true"}
      tolerations:
        - operator: Exists
      # Without it no exit is seen in time, and no total is exact.
      hostPID: true
      automountServiceAccountToken: false
      # A Service's variables would begin with the same prefix as the settings.
      enableServiceLinks: false
      containers:
        - name: sidecar
          image: sidelight:0.1.0
          args:
            - sidecar
            - --agent=$(NODE_IP)
            - --aggregator=https://sidelight.sidelight.svc:7450
            - --token-file=/etc/sidelight/token
            - --ca-file=/etc/sidelight/ca.crt
            - --state-dir=/var/lib/sidelight-sidecar
            - --work-dir=/var/lib/mesos
            - --runtime-dir=/host/run/mesos
            - --cgroup-root=/host/sys/fs/cgroup
            - --log-format=json
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            # No CPU limit: a throttled sidecar misses the moment of an exit.
            limits: {memory: 256Mi}
          securityContext:
            # Kubernetes gives added capabilities only to uid 0.
            runAsUser: 0
            capabilities:
              drop: [ALL]
              # SYS_NICE lets the thread that takes last samples raise its priority, as a pod cannot set ulimits.
              add: [DAC_READ_SEARCH, SYS_NICE]
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: work, mountPath: /var/lib/mesos, readOnly: true, mountPropagation: HostToContainer}
            - {name: runtime, mountPath: /host/run/mesos, readOnly: true}
            - {name: cgroups, mountPath: /host/sys/fs/cgroup, readOnly: true}
            - {name: credentials, mountPath: /etc/sidelight, readOnly: true}
            - {name: state, mountPath: /var/lib/sidelight-sidecar}
      volumes:
        - name: work
          hostPath: {path: /var/lib/mesos, type: Directory}
        - name: runtime
          hostPath: {path: /var/run/mesos, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: credentials
          secret: {secretName: sidelight-sidecar}
        - name: state
          hostPath: {path: /var/lib/sidelight-sidecar, type: DirectoryOrCreate}
