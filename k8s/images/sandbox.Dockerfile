# For `executor.backend=docker`: every language, and pytest.
#   docker build -f k8s/images/sandbox.Dockerfile -t repairgym-sandbox k8s/images
FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
      python3 python3-pytest python3-venv gcc g++ libc6-dev default-jdk-headless junit4 nodejs \
    && rm -rf /var/lib/apt/lists/*
