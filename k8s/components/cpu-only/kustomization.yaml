apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |
      - {op: test, path: /spec/workerGroupSpecs/0/groupName, value: gpu}
      - {op: replace, path: /spec/workerGroupSpecs/0/groupName, value: cpu}
      - {op: remove, path: /spec/workerGroupSpecs/0/template/spec/tolerations}
      - {op: replace, path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/limits, value: {cpu: "8", memory: 24Gi}}
      - {op: test, path: /spec/workerGroupSpecs/2/groupName, value: gpu-node}
      - {op: remove, path: /spec/workerGroupSpecs/2}
