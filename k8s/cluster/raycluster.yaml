apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: repairgym
  annotations: {kubernetes.io/description: "Trains, and runs tests, for RepairGym"}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: repairgym-ray-token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
  headGroupSpec:
    resources: {CPU: "0"}  # Only drivers and the API run here.
    template:
      metadata:
        labels: {repairgym/role: head}
      spec:
        restartPolicy: Never
        securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: ray
            image: repairgym
            env:
              - {name: REPAIRGYM_STORAGE, value: /storage}
              - {name: HF_HOME, value: /storage/huggingface}
              - name: REPAIRGYM_TOKEN
                valueFrom:
                  secretKeyRef: {name: repairgym-api-token, key: token, optional: true}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: serve, containerPort: 8000}
              - {name: metrics, containerPort: 8080}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            volumeMounts:
              - {name: storage, mountPath: /storage}
        volumes:
          - {name: storage, persistentVolumeClaim: {claimName: repairgym-storage}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      template:
        metadata:
          labels: {repairgym/role: worker}
        spec:
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: repairgym
              env:
                - {name: HF_HOME, value: /storage/huggingface}
              ports:
                - {name: metrics, containerPort: 8080}
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: storage, mountPath: /storage}
          volumes:
            - {name: storage, persistentVolumeClaim: {claimName: repairgym-storage}}
    - groupName: executor
      replicas: 1
      minReplicas: 1
      maxReplicas: 32
      resources: {CPU: "0", sandbox: "8"}  # No other role can come here.
      template:
        metadata:
          labels: {repairgym/role: executor}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          # bubblewrap makes namespaces and mounts a /proc, which the default profiles forbid. In a user namespace,
          # the pod may do that with no privilege on its node.
          hostUsers: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
          containers:
            - name: ray
              image: repairgym
              ports:
                - {name: metrics, containerPort: 8080}
              resources:
                limits: {cpu: "8", memory: 24Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, procMount: Unmasked}
    - groupName: gpu-node  # For a worker with several GPUs, and for roles that must be near each other.
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      template:
        metadata:
          labels: {repairgym/role: worker}
        spec:
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: repairgym
              env:
                - {name: HF_HOME, value: /storage/huggingface}
              ports:
                - {name: metrics, containerPort: 8080}
              resources:
                limits: {cpu: "64", memory: 768Gi, nvidia.com/gpu: "8"}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: storage, mountPath: /storage}
          volumes:
            - {name: storage, persistentVolumeClaim: {claimName: repairgym-storage}}
