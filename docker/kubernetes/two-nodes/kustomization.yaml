# One worker on two nodes of eight GPUs: DeepSeek-R1 at TP 8 x PP 2.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: steady
resources: [../gpu, ranks.yaml]
replicas:
  - { name: scheduler, count: 1 }
configMapGenerator:
  - name: steady
    behavior: merge
    literals:
      - STEADY_MODEL=deepseek-ai/DeepSeek-R1
      - STEADY_QUANTIZATION=
      - STEADY_MAX_MODEL_LEN=65536
      - STEADY_TENSOR_PARALLEL_SIZE=8
      - STEADY_PIPELINE_PARALLEL_SIZE=2
      - STEADY_NNODES=2
      - STEADY_MASTER_ADDR=worker-0.ranks
patches:
  - path: worker.yaml
  # The same pods, with the stable names and numbers that ranks need.
  - target: { kind: Deployment, name: worker }
    options: { allowKindChange: true }
    patch: |-
      - { op: replace, path: /kind, value: StatefulSet }
      - { op: remove, path: /spec/strategy }
      - { op: add, path: /spec/serviceName, value: ranks }
      - { op: add, path: /spec/podManagementPolicy, value: Parallel }
      # The two only work together, so they are replaced together: delete both pods.
      - { op: add, path: /spec/updateStrategy, value: { type: OnDelete } }
  - patch: |-
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: { name: worker }
