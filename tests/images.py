"""Builds small images in the layouts of published task sets, and serves them from a registry on loopback."""

import base64
import contextlib
import functools
import gzip
import hashlib
import io
import json
import os
import platform
import re
import secrets
import shutil
import socket
import subprocess
import tarfile
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import requests

from support import wait_for

CREDENTIALS = base64.b64encode(b"tester:password").decode()


def archive(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for path, content in files.items():
            member, data = tarfile.TarInfo(path), content if isinstance(content, bytes) else content.encode()
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@contextlib.contextmanager
def image_with(files, run="true", workdir="/testbed"):
    """The test image with more files, and after a command."""
    import docker

    with contextlib.closing(docker.from_env()) as client:
        container = client.containers.create(
            os.environ["REPAIRGYM_TEST_IMAGE"], ["sh", "-ec", run], network_mode="none"
        )
        container.put_archive("/", archive(files))
        container.start()
        assert container.wait()["StatusCode"] == 0, container.logs()
        container.commit(name := f"layout-{secrets.token_hex(4)}", changes=[f"WORKDIR {workdir}"])
        container.remove()
        try:
            yield name
        finally:
            for each in [name, *(tag for image in client.images.list("repairgym-built") for tag in image.tags)]:
                client.images.remove(each, force=True)


def system_files():
    """The programs that a small image needs, from this machine, with their libraries."""
    programs = {f"bin/{name}": shutil.which(name) for name in ("sh", "bash", "cat", "rm", "mkdir", "grep", "sleep")}
    listing = subprocess.check_output(["ldd", *programs.values()], text=True)
    libraries = {path[1:]: path for path in re.findall(r"(/\S+) \(0x", listing)}
    return {name: Path(path).read_bytes() for name, path in (programs | libraries).items()}


class Registry:
    """Docker's own registry, behind a front that can answer 429 or ask for a password."""

    def __init__(self, folder):
        self.refusals, self.private, self.pulls = Counter(), set(), Counter()
        self.refusal = (429, "TOOMANYREQUESTS")
        self.quota, self.refused, self.on_request = None, set(), lambda name: None
        """`quota` is how many images it gives in all, before it refuses as Docker Hub does."""
        self.given, self._counting = set(), threading.Lock()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._inner = f"127.0.0.1:{free.getsockname()[1]}"
        settings = {"storage": {"filesystem": {"rootdirectory": str(folder)}}, "http": {"addr": self._inner}}
        folder.mkdir()
        (folder / "config.yml").write_text(json.dumps({"version": "0.1", **settings}))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(["docker-registry", "serve", folder / "config.yml"], **quiet)
        self._http, self._first = requests.Session(), {}
        self._http.trust_env = False
        self._front = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.address = f"127.0.0.1:{self._front.server_port}"
        threading.Thread(target=self._front.serve_forever, daemon=True).start()
        wait_for(self._is_up)

    def push(self, name, *layers):
        """Adds an image whose layers are these tar archives."""
        config = {"architecture": {"aarch64": "arm64"}.get(platform.machine(), "amd64"), "os": "linux"}
        config |= {"config": {"Env": ["PATH=/bin"]}, "history": [{"created_by": "test"}] * len(layers)}
        config["rootfs"] = {"type": "layers", "diff_ids": [_digest(layer) for layer in layers]}
        kind = "application/vnd.docker."
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{kind}distribution.manifest.v2+json",
            "config": self._upload(name, json.dumps(config).encode(), f"{kind}container.image.v1+json"),
            "layers": [self._upload(name, _zipped(layer), f"{kind}image.rootfs.diff.tar.gzip") for layer in layers],
        }
        url, headers = f"http://{self._inner}/v2/{name}/manifests/latest", {"Content-Type": manifest["mediaType"]}
        self._http.put(url, json=manifest, headers=headers).raise_for_status()

    def close(self):
        self._front.shutdown()
        self._front.server_close()
        self._process.terminate()
        self._process.wait()

    def _is_within_quota(self, name):
        with self._counting:
            if self.quota is not None and name not in self.given and len(self.given) >= self.quota:
                self.refused.add(name)
                return False
            self.given.add(name)
            return True

    def _is_up(self):
        with contextlib.suppress(requests.ConnectionError):
            return self._http.get(f"http://{self._inner}/v2/").ok

    def _upload(self, name, data, kind):
        known = {"mount": (digest := _digest(data)), "from": self._first.setdefault(digest, name)}
        begun = self._http.post(f"http://{self._inner}/v2/{name}/blobs/uploads/", params=known)
        if begun.status_code != 201:
            self._http.put(begun.headers["Location"], params={"digest": digest}, data=data).raise_for_status()
        return {"mediaType": kind, "size": len(data), "digest": digest}

    def _handler(registry):
        class Front(BaseHTTPRequestHandler):
            def do_GET(self):
                name = self.path.removeprefix("/v2/").partition("/manifests/")[0]
                is_known = self.headers["Authorization"] == f"Basic {CREDENTIALS}"
                if registry.private and name in {"", *registry.private} and not is_known:
                    return self.refuse(401, "UNAUTHORIZED", {"WWW-Authenticate": 'Basic realm="test"'})
                if registry.refusals[name] > 0:
                    registry.refusals[name] -= 1
                    return self.refuse(*registry.refusal, {})
                if "/manifests/" in self.path:
                    registry.on_request(name)
                    if not registry._is_within_quota(name):
                        return self.refuse(429, "TOOMANYREQUESTS", {}, "You have reached your pull rate limit.")
                registry.pulls[name] += self.command == "GET"
                headers = {"Accept": ", ".join(self.headers.get_all("Accept") or ())}
                answer = registry._http.request(self.command, f"http://{registry._inner}{self.path}", headers=headers)
                return self.answer(answer.status_code, answer.headers, answer.content)

            do_HEAD = do_GET

            def refuse(self, status, code, headers, message=None):
                body = json.dumps({"errors": [{"code": code, "message": message or code.lower()}]}).encode()
                self.answer(status, {"Content-Type": "application/json", "Content-Length": len(body), **headers}, body)

            def answer(self, status, headers, body):
                self.send_response(status)
                for key, value in headers.items():
                    self.send_header(key, value)
                self.end_headers()
                self.wfile.write(body * (self.command == "GET"))

            def log_message(self, *arguments):
                pass

        return Front


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@functools.lru_cache(maxsize=4)
def _zipped(layer):
    return gzip.compress(layer, 1, mtime=0)
