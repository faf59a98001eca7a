"""The Compose file, the Kubernetes manifest and the dashboard, each against a real server."""

import json
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path

import grpc
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from support.binary import PATIENCE_S
from support.grpc_client import Client, failure
from support.tenants import tenant, write_tenants

DEPLOY = Path(__file__).parents[2] / "deploy"
pytestmark = pytest.mark.plain_only


def serve_as(helixkv, arguments, *more):
    """With the file's own flags, but on loopback and with small budgets."""
    assert arguments[0] == "serve"
    smaller = ("--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--dram=16MiB", "--disk=0")
    return helixkv.serve(*arguments[1:], *smaller, *more)


def fetch(server, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{server.ready['http']}{path}", timeout=PATIENCE_S) as response:
        return response.read().decode()


def test_composes_command_and_health_check(helixkv):
    service = yaml.safe_load((DEPLOY / "docker/compose.yaml").read_text())["services"]["helixkv"]
    server = serve_as(helixkv, service["command"])
    helixkv.run(*service["healthcheck"]["test"][2:], f"--timeout={PATIENCE_S}", f"--server={server.address}")


def test_the_pods_probes_pass_without_a_token_and_its_store_needs_one(helixkv, pki):
    _, pods = yaml.safe_load_all((DEPLOY / "kubernetes/helixkv.yaml").read_text())
    [container] = pods["spec"]["template"]["spec"]["containers"]
    assert (
        container["ports"][1] == {"name": "http", "containerPort": 7471} and "--http=0.0.0.0:7471" in container["args"]
    )
    secrets = write_tenants(helixkv, json.dumps({"tenants": [tenant("a")]})).parent
    for name in ["server.pem", "server.key"]:
        shutil.copy(pki / name, secrets)
    arguments = [each.replace("/etc/helixkv", str(secrets)) for each in container["args"]]
    assert "every tier is off" in helixkv.run(*arguments, "--dram=0", "--disk=0", status=1).stderr  # past its checks
    server = serve_as(helixkv, arguments)
    for probe in ["startupProbe", "readinessProbe", "livenessProbe"]:
        assert container[probe]["httpGet"]["port"] == "http"
        assert json.loads(fetch(server, container[probe]["httpGet"]["path"]))["status"] == "ok"
    client = Client(server.address, tls=grpc.ssl_channel_credentials((pki / "ca.pem").read_bytes()))
    assert failure(client.stats)[0] == grpc.StatusCode.UNAUTHENTICATED


def test_the_dashboard_asks_for_real_metrics(helixkv, tiny_models, tmp_path):
    server = helixkv.serve(f"--model={tiny_models['qwen3']}", "--http=127.0.0.1:0")
    families = text_string_to_metric_families(fetch(server, "/metrics"))
    labels = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    text = (DEPLOY / "grafana/helixkv.json").read_text()
    assert set(re.findall(r"helixkv_\w+", text)) <= labels.keys()
    queries = [target["expr"] for panel in json.loads(text)["panels"] for target in panel["targets"]]
    groups = [found for query in queries for found in re.findall(r"by \((.*?)\) \((?:rate\()?(\w+)", query)]
    assert groups and all(set(grouping.split(", ")) <= labels[name] for grouping, name in groups)
    if not shutil.which("promtool"):
        pytest.skip("the names are right, but without promtool the syntax is unchecked")
    rules = [{"record": f"q{i}", "expr": query.replace("$__rate_interval", "1m")} for i, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yaml"], check=True)
