# For a cluster that `repairgym cluster up` started. Replace HEAD, and put the cluster's token in ./auth_token.
scrape_configs:
  - job_name: ray
    authorization: {type: Bearer, credentials_file: auth_token}
    http_sd_configs:
      - url: http://HEAD:8265/api/prometheus/sd
        authorization: {type: Bearer, credentials_file: auth_token}
        refresh_interval: 15s
