# Has a raw block volume.
apiVersion: v1
kind: PersistentVolume
metadata: {name: pv-raw}
spec:
  capacity: {storage: 64Mi}
  accessModes: [ReadWriteOnce]
  volumeMode: Block
  csi: {driver: lab.csi.test, volumeHandle: disk-raw}
  claimRef: {namespace: default, name: raw}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: raw}
spec:
  accessModes: [ReadWriteOnce]
  volumeMode: Block
  storageClassName: ""
  volumeName: pv-raw
  resources: {requests: {storage: 64Mi}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: raw}
spec:
  selector: {matchLabels: {app: raw}}
  template:
    metadata: {labels: {app: raw}}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: idle
          image: lab.test/lab:1
          command: [sh, -c, "trap exit TERM; sleep 86400 & wait"]
          volumeDevices: [{name: data, devicePath: /dev/data}]
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: raw}}
