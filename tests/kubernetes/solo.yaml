# One replica that dies at once on SIGTERM, under a budget that never lets it go. It has no readiness gate.
apiVersion: apps/v1
kind: Deployment
metadata: {name: solo}
spec:
  replicas: 1
  selector: {matchLabels: {app: solo}}
  template:
    metadata:
      labels: {app: solo}
      annotations: {node-watcher/surge: "true"}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: server
          image: lab.test/lab:1
          command: [sh, -c, "trap exit TERM; /lab-web 8080 & wait"]
          readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 10}
          volumeMounts: [{name: program, mountPath: /lab-web}]
      volumes: [{name: program, hostPath: {path: /usr/local/bin/lab-web}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: solo}
spec:
  minAvailable: 1
  selector: {matchLabels: {app: solo}}
---
apiVersion: v1
kind: Service
metadata: {name: solo}
spec:
  selector: {app: solo}
  ports: [{port: 8080}]
