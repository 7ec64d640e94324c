# Nothing comes in but what is listed. The kubelet's probes are always let through.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker
spec:
  podSelector:
    matchLabels: { app: worker }
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenizer
spec:
  podSelector:
    matchLabels: { app: tokenizer }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8000 }, { port: 50051 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: scheduler
spec:
  podSelector:
    matchLabels: { app: scheduler }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: tokenizer }
        - podSelector:
            matchLabels: { app: worker }
      ports: [{ port: 50052 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: { app: redis }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: tokenizer }
      ports: [{ port: 6379 }]
