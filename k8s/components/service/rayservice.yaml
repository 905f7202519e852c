apiVersion: ray.io/v1
kind: RayService
metadata:
  name: repairgym
spec:
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: repairgym
        import_path: repairgym.jobs.api.app:build
        route_prefix: /
        args:
          wait_seconds: 1800
          executor: {dedicated: true, cpus: 8, max_workers: 32}
  rayClusterConfig: {}
