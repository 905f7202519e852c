apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [prometheus.yaml]
configMapGenerator:
  - name: repairgym-prometheus
    files: [prometheus.yml=scrape.yaml]
  - name: repairgym-dashboard
    files: [grafana-dashboard.json]
    options:
      labels: {grafana_dashboard: "1"}  # The sidecar of Grafana's chart loads it by this.
