# Mounts the host's root, and so gets a private copy of every mount, and stands in a volume's.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: backup}
spec:
  selector: {matchLabels: {app: backup}}
  template:
    metadata: {labels: {app: backup}}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: agent
          image: lab.test/lab:1
          command: [sh, -c, "cd /host/var/lib/kubelet/plugins/kubernetes.io/csi/*/*/globalmount; exec sleep 86400"]
          volumeMounts: [{name: root, mountPath: /host}]
      volumes:
        - {name: root, hostPath: {path: /}}
