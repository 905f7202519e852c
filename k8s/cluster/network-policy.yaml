apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: repairgym-ingress
spec:
  podSelector:
    matchExpressions: [{key: repairgym/role, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: repairgym/role, operator: Exists}]
    - from:  # The operator reads the dashboard, and checks the API's health.
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
        - podSelector:
            matchLabels: {repairgym/client: "true"}
      ports: [{port: 8265}, {port: 8000}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: repairgym-prometheus}
      ports: [{port: 8080}]
---
# Executors reach the other Ray pods and DNS, and nothing else.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: repairgym-executor-egress
spec:
  podSelector:
    matchLabels: {repairgym/role: executor}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchExpressions: [{key: repairgym/role, operator: Exists}]
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
