apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: worker
          env:
            - name: STEADY_NODE_RANK
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
          resources:
            requests: { cpu: "32", memory: 256Gi }
            limits: { cpu: "32", memory: 256Gi, nvidia.com/gpu: 8 }
