# Needs an external metrics adapter: docs/deployment.md has its rules.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: worker }
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: External
      external:
        metric: { name: steady_sequences_waiting }
        target: { type: AverageValue, averageValue: "4" }
    # An empty queue alone would shrink a fleet that is just keeping up.
    - type: External
      external:
        metric: { name: steady_sequences_running }
        target: { type: AverageValue, averageValue: "32" }
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600 # a worker is slow to get back
