"""The manifests, against a real API server with KubeRay's schemas. No operator or pod runs."""

import gzip
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from network import TOKEN, answers, network

from repairgym.jobs.recipes.loading import load_recipe
from support import wait_for

pytestmark = pytest.mark.service
K8S = Path(__file__).parents[2] / "k8s"
BASES = sorted(
    str(path.parent.relative_to(K8S)) for path in K8S.rglob("kustomization.yaml") if "components" not in path.parts
)


def built(folder):
    return list(yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", folder])))


def cluster_of(manifests):
    [spec] = [each["spec"] for each in manifests if each["apiVersion"] == "ray.io/v1"]
    return spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec


@pytest.fixture(scope="module")
def create(data):
    with network(0) as [hub]:
        (hub.home / "tokens").write_text(f"{TOKEN},admin,admin,system:masters\n")
        hub.run("openssl", "genrsa", "-out", "key", "2048")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        hub.start("etcd", "--unsafe-no-fsync", **quiet)
        options = """--etcd-servers=http://127.0.0.1:2379 --cert-dir=. --token-auth-file=tokens --allow-privileged
            --service-account-key-file=key --service-account-signing-key-file=key --service-account-issuer=test
            --service-cluster-ip-range=10.96.0.0/24 --disable-admission-plugins=ServiceAccount"""
        hub.start("kube-apiserver", f"--advertise-address={hub.address}", *options.split(), **quiet)
        access = {"headers": {"Authorization": f"Bearer {TOKEN}"}, "verify": str(hub.home / "apiserver.crt")}
        wait_for(lambda: answers(f"https://{hub.address}:6443/api/v1/namespaces/default", **access), 180)
        kubectl = ["kubectl", f"--server=https://{hub.address}:6443", f"--token={TOKEN}"]
        kubectl += ["--certificate-authority=apiserver.crt"]
        for path in (data / "kuberay-crds").glob("*.gz"):
            (hub.home / "schema.yaml").write_bytes(gzip.decompress(path.read_bytes()))
            hub.run(*kubectl, "create", "-f", "schema.yaml")
        hub.run(*kubectl, "wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")

        def create(manifests, status=0):
            (hub.home / "new.yaml").write_text(yaml.safe_dump_all(manifests))
            return hub.run(*kubectl, "create", "--dry-run=server", "--validate=strict", "-f", "new.yaml", status=status)

        yield create


@pytest.mark.parametrize("base", BASES)
def test_every_manifest_is_accepted_and_so_are_the_pods_in_it(create, base):
    manifests = built(K8S / base)
    if base != "monitoring":
        spec = cluster_of(manifests)
        templates = [group["template"] for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]]
        manifests += [
            {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": f"pod-{number}"}, "template": template}
            for number, template in enumerate(templates)
        ]
    assert create(manifests).count("created (server dry run)") == len(manifests)


@pytest.mark.parametrize("kind", ["job", "service"])
def test_components_combine(create, kind, tmp_path):
    root = os.path.relpath(K8S, tmp_path)
    parts = [f"{root}/components/{name}" for name in ("cpu-only", "docker-sidecar", kind)]
    (tmp_path / "kustomization.yaml").write_text(
        yaml.safe_dump({"resources": [f"{root}/cluster"], "components": parts})
    )
    manifests = built(tmp_path)
    create(manifests)
    workers, executors = cluster_of(manifests)["workerGroupSpecs"]
    assert workers["groupName"] == "cpu"
    assert executors["template"]["spec"]["initContainers"][0]["name"] == "docker"


def test_rdma_goes_to_the_eight_gpu_pods_alone_also_in_a_job(create, tmp_path):
    root = os.path.relpath(K8S, tmp_path)
    overlay = {"resources": [f"{root}/overlays/rdma"], "components": [f"{root}/components/job"]}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    manifests = built(tmp_path)
    create(manifests)
    *others, group = cluster_of(manifests)["workerGroupSpecs"]
    assert others == cluster_of(built(K8S / "job"))["workerGroupSpecs"][:2]
    pod = group["template"]["spec"]
    [container] = pod["containers"]
    assert {"nvidia.com/gpu", "rdma/rdma_shared_device_a"} <= container["resources"]["limits"].keys()
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert {"HF_HOME", "NCCL_IB_HCA"} <= {each["name"] for each in container["env"]}
    [name] = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    assert [volume["emptyDir"]["medium"] for volume in pod["volumes"] if volume["name"] == name] == ["Memory"]


def test_a_misspelt_field_is_refused(create):
    manifests = built(K8S / "job")
    cluster_of(manifests)["workerGroupSpecs"][1]["maxReplica"] = 3
    assert "unknown field" in create(manifests, status=1)


def test_the_jobs_command_and_the_services_application_load(monkeypatch):
    from ray.serve.schema import ServeDeploySchema

    from repairgym.common.errors import InputError
    from repairgym.jobs.api.app import build

    [job] = [each for each in built(K8S / "job") if each["kind"] == "RayJob"]
    program, command, recipe, *overrides = shlex.split(job["spec"]["entrypoint"])
    assert (program, command) == ("repairgym", "train")
    assert load_recipe(recipe, overrides).executor.cpus == int(
        job["spec"]["rayClusterSpec"]["workerGroupSpecs"][1]["resources"]["sandbox"]
    )
    [service] = [each for each in built(K8S / "service") if each["kind"] == "RayService"]
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"])).applications
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    monkeypatch.delenv("REPAIRGYM_TOKEN", raising=False)
    with pytest.raises(InputError, match="set REPAIRGYM_TOKEN"):
        build(application.args)
    monkeypatch.setenv("REPAIRGYM_TOKEN", "secret")
    assert build(application.args)
