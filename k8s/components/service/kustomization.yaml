# Moves the RayCluster into a RayService. It goes after the components that change the cluster.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rayservice.yaml]
patches:
  - target: {kind: RayCluster}
    patch: '[{"op": "add", "path": "/metadata/annotations/config.kubernetes.io~1local-config", "value": "true"}]'
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - {select: {kind: RayService}, fieldPaths: [spec.rayClusterConfig]}
