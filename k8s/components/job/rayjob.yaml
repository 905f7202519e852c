apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: repairgym
spec:
  entrypoint: >-
    repairgym train ppo-micro run_dir=runs/ppo-micro cluster.wait_seconds=1800
    executor.dedicated=true executor.cpus=8 executor.max_workers=32
  submissionMode: HTTPMode
  backoffLimit: 3  # Each new attempt resumes from the run folder.
  shutdownAfterJobFinishes: true
  rayClusterSpec: {}
