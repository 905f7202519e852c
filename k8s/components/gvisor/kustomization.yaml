# Puts gVisor between executors and their node's kernel. bubblewrap still keeps candidates from Ray.
# The cluster must have a RuntimeClass called gvisor.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |
      - {op: test, path: /spec/workerGroupSpecs/1/groupName, value: executor}
      - {op: add, path: /spec/workerGroupSpecs/1/template/spec/runtimeClassName, value: gvisor}
      - {op: remove, path: /spec/workerGroupSpecs/1/template/spec/hostUsers}
      - {op: remove, path: /spec/workerGroupSpecs/1/template/spec/securityContext/seccompProfile}
      - {op: remove, path: /spec/workerGroupSpecs/1/template/spec/securityContext/appArmorProfile}
      - {op: remove, path: /spec/workerGroupSpecs/1/template/spec/containers/0/securityContext/procMount}
