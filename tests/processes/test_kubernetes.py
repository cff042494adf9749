"""The manifests, as far as they can be checked without a cluster."""

import json
import re
import subprocess

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import teletensor as tt
from teletensor.common.addresses import parse_address
from teletensor.common.transport import open_channel
from tests.support.helpers import ROOT, assert_same, environment, process

kubernetes_validate = pytest.importorskip("kubernetes_validate", reason="use `make test-clusters`")
yaml = pytest.importorskip("yaml")

FILES = sorted(ROOT.glob("deploy/kubernetes/*.yaml"))
SECRET, SERVICE, WORKERS = MANIFESTS = [yaml.safe_load(file.read_text()) for file in FILES]
POD = WORKERS["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
PROBES = [CONTAINER[f"{kind}Probe"]["grpc"] for kind in ("startup", "readiness", "liveness")]


@pytest.mark.parametrize("version", ["1.27", "1.35"])  # The first is that from which gRPC probes are stable.
def test_they_match_the_schema(version):
    for manifest in MANIFESTS:
        assert kubernetes_validate.validate(manifest, version, strict=True) == version
    with pytest.raises(kubernetes_validate.ValidationError, match="replica"):
        kubernetes_validate.validate(WORKERS | {"spec": WORKERS["spec"] | {"replica": 3}}, version, strict=True)


def test_they_refer_to_one_another_and_to_the_image():
    assert (SERVICE["metadata"]["name"], SERVICE["spec"]["clusterIP"]) == (WORKERS["spec"]["serviceName"], "None")
    assert SERVICE["spec"]["selector"] == WORKERS["spec"]["selector"]["matchLabels"] == POD["metadata"]["labels"]
    assert {it["port"] for it in PROBES} == {7470}
    assert {it["name"]: it["port"] for it in SERVICE["spec"]["ports"]} == {"grpc": 7470, "direct": 7480}
    assert f"--uid {POD['spec']['securityContext']['runAsUser']} " in (ROOT / "Dockerfile").read_text()
    assert POD["spec"]["enableServiceLinks"] is False
    assert not {"data", "stringData"} & SECRET.keys()


def test_the_containers_command_serves_its_probes_and_needs_the_secrets_token():
    sources = {
        ("metadata.name",): "teletensor-1",
        ("metadata.namespace",): "lab",
        ("requests.cpu",): "1",
        (SECRET["metadata"]["name"], "token"): "the secret's",
    }
    variables = {
        it["name"]: it.get("value") or sources[tuple(*map(dict.values, it["valueFrom"].values()))]
        for it in CONTAINER["env"]
    }
    command = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in CONTAINER["command"]]
    assert f"--advertise=teletensor-1.{SERVICE['metadata']['name']}.lab.svc:7470" in command
    command[command.index("--listen=0.0.0.0:7470")] = "--listen=127.0.0.1:0"
    for name, variable in {"metrics": "TELETENSOR_METRICS_PORT", "direct": "TELETENSOR_DIRECT_PORT"}.items():
        assert {"name": name, "containerPort": int(variables[variable])} in CONTAINER["ports"]
        variables[variable] = "0"

    with process("-m", *command, env=environment(**variables), stderr=subprocess.PIPE) as worker:
        address = next(line for line in map(json.loads, worker.stderr) if line.get("event") == "listening")["address"]
        with open_channel(parse_address(address)) as channel:
            for probe in PROBES:
                request = health_pb2.HealthCheckRequest(service=probe.get("service", ""))
                reply = health_pb2_grpc.HealthStub(channel).Check(request)
                assert reply.status == reply.SERVING
        with pytest.raises(tt.errors.UnauthenticatedError):
            tt.EagerSession([address], token="another")
        with tt.EagerSession([address], token="the secret's") as session:
            assert_same(session.put(1) + 1, 2)
