apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: steady
resources: [../base]
patches:
  - path: worker.yaml
