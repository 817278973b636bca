# Appends to a volume, and writes a last line, with the time, when it is told to stop.
apiVersion: v1
kind: PersistentVolume
metadata: {name: pv-db}
spec:
  capacity: {storage: 64Mi}
  accessModes: [ReadWriteOnce]
  volumeMode: Filesystem
  csi: {driver: lab.csi.test, volumeHandle: disk-db}
  claimRef: {namespace: default, name: db}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: db}
spec:
  accessModes: [ReadWriteOnce]
  volumeMode: Filesystem
  storageClassName: ""
  volumeName: pv-db
  resources: {requests: {storage: 64Mi}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: writer
          image: lab.test/lab:1
          command:
            - sh
            - -c
            - |
              trap 'echo last write on $NODE at `date +%s` >>/data/log; exit' TERM
              exec 3>>/data/log
              echo started on $NODE >&3
              sleep 86400 & wait
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: data, mountPath: /part, subPath: part}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: db}}
