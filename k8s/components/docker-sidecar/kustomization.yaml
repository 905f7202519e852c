# A Docker engine in each executor pod, for `executor.backend=docker` and tasks with images. The engine is privileged.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    path: sidecar.yaml
  - target: {kind: NetworkPolicy, name: repairgym-executor-egress}
    patch: |
      - op: add  # For pulling images.
        path: /spec/egress/-
        value:
          to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 169.254.0.0/16]}}]
          ports: [{port: 443}]
