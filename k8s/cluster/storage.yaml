# Run folders and downloaded models. Executors never mount it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: repairgym-storage
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
