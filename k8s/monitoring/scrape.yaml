global: {scrape_interval: 10s}
scrape_configs:
  - job_name: ray
    authorization: {type: Bearer, credentials_file: /etc/ray-token/auth_token}
    kubernetes_sd_configs:
      - {role: pod, namespaces: {own_namespace: true}}
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_label_repairgym_role], regex: .+}
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
