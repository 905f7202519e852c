import contextlib
import os
import socket
import subprocess

import pytest
import requests

from support import wait_for


@pytest.fixture
def storage(tmp_path, monkeypatch):
    """A real S3 server on loopback, with the empty bucket `bucket`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "a-secret", "AWS_DEFAULT_REGION": "us-east-1"}
    places = {"AWS_ENDPOINT_URL": f"http://{address}", "REPAIRGYM_CACHE": str(tmp_path / "cache")}
    for name, value in (keys | places | {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "s3/bucket").mkdir(parents=True)
    owner = {"MINIO_ROOT_USER": "key", "MINIO_ROOT_PASSWORD": "a-secret", "CI": "true", "HOME": str(tmp_path)}
    env = os.environ | owner | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}

    def is_ready():
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"http://{address}/minio/health/cluster", timeout=10).ok

    with subprocess.Popen(["minio", "server", "--quiet", f"--address={address}", tmp_path / "s3"], env=env) as server:
        try:
            wait_for(is_ready, 60)
            yield
        finally:
            server.kill()
