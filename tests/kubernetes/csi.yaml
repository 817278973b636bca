# The test CSI plugin's node service. The lab itself is the attacher.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: lab.csi.test}
spec: {attachRequired: true}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: csi}
spec:
  selector: {matchLabels: {app: csi}}
  template:
    metadata: {labels: {app: csi}}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 1
      tolerations: [{operator: Exists}]
      containers:
        - name: plugin
          image: lab.test/lab:1
          command: [/lab-csi, node, $(NODE)]
          securityContext: {privileged: true}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # kubelet sends the escaped path as the authority, which is valid only before an "@".
            - {name: CSI_ENDPOINT, value: /var/lib/kubelet/plugins_registry/lab@csi.sock}
          volumeMounts:
            - {name: program, mountPath: /lab-csi}
            - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
            - {name: devices, mountPath: /dev}
      volumes:
        - {name: program, hostPath: {path: /usr/local/bin/lab-csi}}
        - {name: kubelet, hostPath: {path: /var/lib/kubelet}}
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry}}
        - {name: devices, hostPath: {path: /dev}}
