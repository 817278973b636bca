# Two replicas, of which one may be disrupted.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: idle
          image: lab.test/lab:1
          command: [sh, -c, "trap exit TERM; sleep 86400 & wait"]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web-budget}
spec:
  minAvailable: 1
  selector: {matchLabels: {app: web}}
