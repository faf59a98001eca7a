"""/metrics and /health."""

import contextlib
import http.client
import json
import os
import resource
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.binary import PATIENCE_S, Binary, Server, wait_until
from support.grpc_client import KIB, Client, context, failure
from support.sick_drive import limit_file_size

HTTP = "--http=127.0.0.1:0"
TOKENS, DATA = context(10, 16 * KIB)


def fetch(server: Server, path: str, method: str = "GET", body: bytes | None = None) -> tuple[int, str]:
    with contextlib.closing(http.client.HTTPConnection(server.ready["http"], timeout=PATIENCE_S)) as connection:
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.status, response.read().decode()


def connect(server: Server) -> socket.socket:
    return socket.create_connection(("127.0.0.1", int(server.ready["http"].rpartition(":")[2])), PATIENCE_S)


def test_metrics_follow_the_traffic(helixkv: Binary) -> None:
    server = helixkv.serve(disk="8MiB")
    assert "http" not in server.ready
    Client(server.address).create(16 * KIB)
    Client(server.address).put(TOKENS, DATA, durable=True)
    server.stop()
    server = helixkv.serve(HTTP, disk="8MiB")
    client = Client(server.address)
    for _ in range(3):
        assert client.exact_prefix(TOKENS, DATA) == 10
    families = list(text_string_to_metric_families(fetch(server, "/metrics")[1]))
    assert all(family.documentation and family.type != "unknown" for family in families)
    samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    for tier, gets in (("device", 0), ("dram", 2), ("disk", 1)):
        assert samples["helixkv_tier_hit_blocks_total", tier] == 10 * gets == client.stats()[f"{tier}_hit_blocks"]
        assert samples["helixkv_tier_hit_bytes_total", tier] == len(DATA) * gets
        assert samples["helixkv_tier_read_seconds_count", tier] == gets
        buckets = [(float(key[2]), count) for key, count in samples.items() if key[1:2] == (tier,) and len(key) == 3]
        assert buckets == sorted(buckets) and buckets[-1] == (float("inf"), gets)
    bound = min(float(key[2]) for key, count in samples.items() if key[1:2] == ("disk",) and len(key) == 3 and count)
    assert bound / 2.5 <= samples["helixkv_tier_read_seconds_sum", "disk"] <= bound
    assert 0 < samples["helixkv_lock_held_seconds_total",] * 1e9 <= client.stats()["lock_held_ns"]
    assert samples["helixkv_corrupt_blocks_total",] == samples["helixkv_rpc_calls_waiting",] == 0


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed; it comes with Prometheus")
def test_promtool_accepts_the_metrics(helixkv: Binary) -> None:
    text = fetch(helixkv.serve(HTTP), "/metrics")[1]
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_health_says_why_a_tier_is_degraded(helixkv: Binary) -> None:
    helixkv.data_dir = helixkv.directory / os.fsdecode(b'quo"te\xff')
    server = helixkv.serve(HTTP, "--io=threads", "--log-level=error", disk="8MiB")
    client = Client(server.address)
    client.create(16 * KIB)
    sound = {"status": "ok", "tiers": {"device": {"status": "off"}, "dram": {"status": "ok"}, "disk": {"status": "ok"}}}
    assert json.loads(fetch(server, "/health")[1]) == sound
    with limit_file_size(server):
        failure(client.create, 16 * KIB, "another")
        status, text = fetch(server, "/health")
        disk = json.loads(text)["tiers"]["disk"]
        assert (status, json.loads(text)["status"], disk["status"], disk["writable"]) == (200, *["degraded"] * 2, False)
        assert 'quo"te?/catalog.log' in disk["cause"] and "File too large" in disk["cause"]
        assert 'helixkv_tier_degraded{tier="disk"} 1\n' in fetch(server, "/metrics")[1]
    wait_until(lambda: json.loads(fetch(server, "/health")[1]) == sound)


def test_a_server_that_can_write_nothing_starts_degraded_and_serves(helixkv: Binary) -> None:
    limit = (0, resource.RLIM_INFINITY)
    server = helixkv.serve(disk="8MiB")
    Client(server.address).create(16 * KIB)
    Client(server.address).put(TOKENS, DATA, durable=True)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limit)
    server.stop()
    server = helixkv.serve(HTTP, disk="8MiB", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    assert json.loads(fetch(server, "/health")[1])["status"] == "degraded"
    assert Client(server.address).exact_prefix(TOKENS, DATA) == 10
    server.stop()
    assert helixkv.json("check", "--data-dir=data")["blocks"] == 10


def test_bad_requests_and_crowds(helixkv: Binary) -> None:
    server = helixkv.serve(HTTP)
    status, text = fetch(server, "/<b>")
    assert status == 404 and "<b>" not in text
    assert fetch(server, "/health?x=1", "HEAD") == (200, "")
    assert fetch(server, "/metrics", "POST", b"x")[0] == 405
    for request, code in [
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n", b" 413 "),
        (b"GET /health HTTP/1.1\r\nX: " + b"x" * 9000 + b"\r\n\r\n", b" 400 "),
        (b"\0junk\r\n\r\n", b" 400 "),
    ]:
        with connect(server) as connection:
            connection.sendall(request)
            assert code in connection.recv(100)

    descriptors = Path(f"/proc/{server.process.pid}/fd")
    before = len(list(descriptors.iterdir()))
    with contextlib.ExitStack() as crowd:
        for _ in range(330):
            crowd.enter_context(connect(server))
        time.sleep(0.3)
        assert len(list(descriptors.iterdir())) - before <= 260
    assert fetch(server, "/health")[0] == 200


@pytest.mark.parametrize("sent", [b"", b"GET /hea", b"POST /metrics HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf"])
def test_unfinished_requests_give_way_to_new_ones(helixkv: Binary, sent: bytes) -> None:
    server = helixkv.serve(HTTP)
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(connect(server)) for _ in range(600)]
        for connection in crowd:
            with contextlib.suppress(OSError):
                connection.sendall(sent)
        assert fetch(server, "/health")[0] == 200
        # So the answer did not have to wait until all of them had timed out.
        assert 200 <= sum(map(is_open, crowd)) <= 256


def is_open(connection: socket.socket) -> bool:
    connection.setblocking(False)
    try:
        return bool(connection.recv(1))
    except OSError as error:
        return isinstance(error, BlockingIOError)


def test_the_address_is_checked(helixkv: Binary) -> None:
    serve = ("serve", "--listen=127.0.0.1:0", "--dram=8MiB", "--disk=0")
    assert "--allow-unauthenticated" in helixkv.error(*serve, "--http=0.0.0.0:0", status=2)
    assert "--http" in helixkv.error(*serve, "--http=unix:socket", status=2)
    taken = helixkv.serve(HTTP).ready["http"]
    assert "in use; choose another --http" in helixkv.error(*serve, f"--http={taken}")
