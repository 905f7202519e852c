apiVersion: v1
kind: ServiceAccount
metadata: {name: repairgym-prometheus}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: repairgym-prometheus}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: repairgym-prometheus}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: repairgym-prometheus}
subjects:
  - {kind: ServiceAccount, name: repairgym-prometheus}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: repairgym-prometheus}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: repairgym-prometheus}
  template:
    metadata:
      labels: {app.kubernetes.io/name: repairgym-prometheus}
    spec:
      serviceAccountName: repairgym-prometheus
      securityContext: {runAsNonRoot: true, runAsUser: 65534, fsGroup: 65534, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: prometheus
          image: prom/prometheus:v3.5.0
          ports:
            - {name: http, containerPort: 9090}
          resources:
            limits: {cpu: "1", memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /etc/prometheus}
            - {name: token, mountPath: /etc/ray-token}
            - {name: data, mountPath: /prometheus}
      volumes:
        - {name: config, configMap: {name: repairgym-prometheus}}
        - {name: token, secret: {secretName: repairgym-ray-token}}
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: repairgym-prometheus}
spec:
  selector: {app.kubernetes.io/name: repairgym-prometheus}
  ports:
    - {name: http, port: 9090}
