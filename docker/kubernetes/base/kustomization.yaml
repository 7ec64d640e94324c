# Needs a Secret called steady in the namespace. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: steady
resources:
  - redis.yaml
  - scheduler.yaml
  - tokenizer.yaml
  - worker.yaml
  - autoscaler.yaml
  - network-policy.yaml
configMapGenerator:
  - name: steady
    literals:
      - STEADY_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - STEADY_QUANTIZATION=int8
      - STEADY_SCHEDULER=scheduler:50052
      - STEADY_DRAIN_SECONDS=120
