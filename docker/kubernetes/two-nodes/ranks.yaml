# Gives worker-0.ranks an address before it is ready, since it needs worker-1 to become so.
apiVersion: v1
kind: Service
metadata:
  name: ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: worker }
  ports:
    - { name: master, port: 29500 }
---
# torch.distributed has no authentication, and NCCL picks its own ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ranks
spec:
  podSelector:
    matchLabels: { app: worker }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: worker }
