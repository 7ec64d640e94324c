apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: worker
          image: steadyserve-worker-gpu
          resources:
            requests: { memory: 48Gi }
            limits: { memory: 48Gi, nvidia.com/gpu: 1 }
      volumes:
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 16Gi } }
