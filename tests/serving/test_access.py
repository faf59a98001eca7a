"""Tenants and TLS in front of the model."""

import contextlib
import http.client
import json
import ssl
from pathlib import Path

import grpc
import openai
import pytest
from support.binary import PATIENCE_S, Binary, Server, wait_until
from support.grpc_client import failure, spec_of
from support.served import ENDLESS, HELLO, SAYING, Served, model_flags
from support.tenants import serve_tenants, tenant, token_of

LONG = [{"role": "user", "content": "x" * 100}]


def test_tenants_share_no_cache_and_keep_their_rights(helixkv: Binary, scripted_model: Path) -> None:
    server = serve_tenants(helixkv, [tenant("a"), tenant("b")], *model_flags(scripted_model), disk="128MiB")
    a, b = Served(server, token_of("a")), Served(server, token_of("b"))
    b.store.call("CreateNamespace", name="scripted", spec=spec_of(4096))  # has the model's name, and other blocks
    hits = [served.chat(LONG).usage.prompt_tokens_details.cached_tokens > 0 for served in [a, a, b, b]]
    assert hits == [False, True, False, True]
    assert a.http("POST", "/v1/contexts", {"name": "mine", "prompt": "x" * 50})[0] == 200
    assert b.http("POST", "/v1/completions", {"context": "mine"})[0] == 404
    assert b.http("GET", "/v1/contexts")[1]["data"] == [] and b.http("DELETE", "/v1/contexts/mine")[0] == 404
    assert (
        "engine_steps" not in a.store.stats()
        and "engine_steps" in Served(server, token_of("a", "operator")).store.stats()
    )

    for token, status, code in [
        (None, 401, grpc.StatusCode.UNAUTHENTICATED),
        (token_of("nobody"), 401, grpc.StatusCode.UNAUTHENTICATED),
        (token_of("a", "read"), 403, grpc.StatusCode.PERMISSION_DENIED),
        (token_of("a", "scoped"), 403, grpc.StatusCode.PERMISSION_DENIED),
    ]:
        other = Served(server, token)
        assert other.http("POST", "/v1/chat/completions", {"messages": HELLO})[0] == status
        assert other.http("POST", "/v1/contexts", {"name": "mine", "prompt": "y"})[0] == status
        assert other.http("DELETE", "/v1/contexts/mine")[0] == status
        assert other.http("GET", "/v1/models")[0] == (401 if status == 401 else 200)
        assert failure(list, other.generate(prompt={"text": "a"}))[0] == code
    assert Served(server).http("GET", "/health")[1]["tiers"]


def test_a_tenants_bodies_fill_only_its_own_share(helixkv: Binary, scripted_model: Path) -> None:
    server = serve_tenants(helixkv, [tenant(f"t{i}") for i in range(96)], *model_flags(scripted_model))  # 4 MiB each
    a, b = Served(server, token_of("t0")), Served(server, token_of("t1", "operator"))
    large = {"prompt": "a", "max_tokens": 1, "user": "u" * (3 << 20)}
    with a.post_and_hold(large | ENDLESS):
        wait_until(lambda: b.engine_stats("running_requests") == (1,))
        assert [served.http("POST", "/v1/completions", large)[0] for served in [a, b]] == [429, 200]


def test_a_tenants_flood_fills_only_its_own_queue(helixkv: Binary, scripted_model: Path) -> None:
    tenants = [tenant("a", running_calls=1, waiting_calls=1), tenant("b")]
    server = serve_tenants(helixkv, tenants, *model_flags(scripted_model))
    a = Served(server, token_of("a"))
    with a.post_and_hold(ENDLESS), a.post_and_hold(ENDLESS):
        operator = Served(server, token_of("b", "operator"))
        wait_until(
            lambda: operator.engine_stats("running_requests") == (1,) and a.store.stats()["rpc_calls_waiting"] == 1
        )
        with pytest.raises(openai.RateLimitError):
            a.chat()
        assert operator.chat().choices[0].message.content == SAYING
    wait_until(lambda: a.store.stats()["rpc_calls_running"] == 1)
    assert a.chat().choices[0].message.content == SAYING


def fetch(server: Server, path: str, tls: ssl.SSLContext | None, token: str = "") -> tuple[int, bytes]:
    address = "127.0.0.1:" + server.ready["http"].rpartition(":")[2]
    link = http.client.HTTPSConnection(address, context=tls) if tls else http.client.HTTPConnection(address)
    with contextlib.closing(link):
        link.timeout = PATIENCE_S
        link.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        response = link.getresponse()
        return response.status, response.read()


def test_mutual_tls(helixkv: Binary, scripted_model: Path, pki: Path) -> None:
    def trusting(identity: str | None) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=pki / "ca.pem")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if identity:
            context.load_cert_chain(pki / f"{identity}.pem", pki / f"{identity}.key")
        return context

    tls = [f"--tls-cert={pki}/server.pem", f"--tls-key={pki}/server.key"]
    assert fetch(helixkv.serve(*model_flags(scripted_model), *tls), "/v1/models", trusting(None))[0] == 200
    assert fetch(helixkv.serve("--http=127.0.0.1:0", *tls), "/metrics", None)[0] == 200
    server = helixkv.serve(*model_flags(scripted_model), *tls, f"--tls-client-ca={pki}/ca.pem", "--max-batch=1")
    for context in [None, trusting(None), trusting("rogue")]:
        with pytest.raises((OSError, http.client.HTTPException)):
            fetch(server, "/v1/models", context)
    transport = openai.DefaultHttpxClient(verify=trusting("client"), trust_env=False)
    client = openai.OpenAI(base_url=f"https://{server.ready['http']}/v1", api_key="none", http_client=transport)
    with pytest.raises(openai.APITimeoutError):  # which must cancel it, or the next would wait for ever
        client.with_options(max_retries=0, timeout=0.3).completions.create(
            model="scripted", prompt="", extra_body=ENDLESS
        )
    messages = [{"role": "user", "content": "Hello"}]
    for _ in range(2):
        chunks = client.chat.completions.create(model="scripted", messages=messages, user="u" * 200000, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == SAYING


def test_beyond_loopback_the_model_needs_credentials(helixkv: Binary, scripted_model: Path) -> None:
    assert "--tenants" in helixkv.error("serve", f"--model={scripted_model}", "--http=0.0.0.0:0", status=2)
    exposed = ["serve", f"--model={scripted_model}", "--http=0.0.0.0:0", "--tenants=tenants.yaml"]
    assert "--allow-plaintext" in helixkv.error(*exposed, status=2)


@pytest.mark.long_only  # it opens a port to the network
def test_beyond_loopback_the_figures_are_for_operators(helixkv: Binary, scripted_model: Path) -> None:
    flags = [flag for flag in model_flags(scripted_model) if "--http" not in flag] + ["--http=0.0.0.0:0"]
    server = serve_tenants(helixkv, [tenant("a")], *flags, "--allow-plaintext")
    assert [fetch(server, "/metrics", None, token_of("a", kind))[0] for kind in ["write", "operator"]] == [403, 200]
    assert json.loads(fetch(server, "/health", None)[1]) == {"status": "ok"}
