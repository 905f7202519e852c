# Lets NCCL use InfiniBand or RoCE between the eight-GPU pods. The cluster must offer the adapters as a resource:
# rdma/rdma_shared_device_a is the name in the examples of NVIDIA's Network Operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |
      - {op: test, path: /spec/workerGroupSpecs/2/groupName, value: gpu-node}
      - {op: add, path: /spec/workerGroupSpecs/2/template/spec/containers/0/resources/limits/rdma~1rdma_shared_device_a, value: "1"}
      # An adapter reads only memory that is locked.
      - {op: add, path: /spec/workerGroupSpecs/2/template/spec/containers/0/securityContext/capabilities/add, value: [IPC_LOCK]}
      - {op: add, path: /spec/workerGroupSpecs/2/template/spec/containers/0/env/-, value: {name: NCCL_IB_HCA, value: mlx5}}
      # The ranks find each other over the pod's own interface.
      - {op: add, path: /spec/workerGroupSpecs/2/template/spec/containers/0/env/-, value: {name: NCCL_SOCKET_IFNAME, value: eth0}}
      # NCCL then logs whether it uses NET/IB, or has fallen back to NET/Socket.
      - {op: add, path: /spec/workerGroupSpecs/2/template/spec/containers/0/env/-, value: {name: NCCL_DEBUG, value: INFO}}
      - {op: add, path: /spec/workerGroupSpecs/2/template/spec/containers/0/env/-, value: {name: NCCL_DEBUG_SUBSYS, value: "INIT,NET"}}
      # Room for Ray's object store, which takes up to 200 GB, and for NCCL beside it.
      - {op: add, path: /spec/workerGroupSpecs/2/template/spec/containers/0/volumeMounts/-, value: {name: shared-memory, mountPath: /dev/shm}}
      - {op: add, path: /spec/workerGroupSpecs/2/template/spec/volumes/-, value: {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 256Gi}}}
