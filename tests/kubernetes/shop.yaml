# Three replicas that die at once on SIGTERM, of which two have to stay. The lab adds the third.
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: shop}}
  template:
    metadata: {labels: {app: shop}}
    spec:
      automountServiceAccountToken: false
      readinessGates: [{conditionType: node-watcher/serving}]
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
metadata: {name: shop-budget}
spec:
  minAvailable: 2
  selector: {matchLabels: {app: shop}}
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec:
  selector: {app: shop}
  ports: [{port: 8080}]
