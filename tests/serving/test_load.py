"""Clients that leave, dawdle or crowd in, and a server that stops under them."""

import contextlib
import http.client
import json
import urllib.request
from pathlib import Path

import grpc
import openai
import pytest
from support.binary import PATIENCE_S, Binary, wait_until
from support.grpc_client import failure
from support.served import ENDLESS, SAYING, Served, serve_model

ENDLESS_CALL = {"prompt": {"text": "a"}, "ignore_eos": True}


def await_requests(served: Served, running: int, waiting: int, cancelled: int) -> None:
    names = ["running_requests", "waiting_requests", "cancelled_requests"]
    wait_until(lambda: served.engine_stats(*names) == (running, waiting, cancelled))


def test_overload_and_disconnects(helixkv: Binary, scripted_model: Path) -> None:
    served = serve_model(helixkv, scripted_model, "--max-batch=1", "--max-queue=3")
    running = served.post_and_hold(ENDLESS)
    await_requests(served, 1, 0, 0)
    queued = [served.post_and_hold(ENDLESS | {"stream": stream}) for stream in [False, True]]
    call = served.generate(**ENDLESS_CALL)
    await_requests(served, 1, 3, 0)
    for stream in [False, True]:
        with pytest.raises(openai.RateLimitError) as error:
            served.chat(stream=stream)
        assert error.value.response.headers["Retry-After"] == "1"
    assert failure(list, served.generate(**ENDLESS_CALL))[0] == grpc.StatusCode.RESOURCE_EXHAUSTED
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{served.server.ready['http']}/metrics") as page:
        assert b"helixkv_engine_refused_requests_total 3\n" in page.read()

    for link in queued:
        link.close()
    call.cancel()
    await_requests(served, 1, 0, 3)
    running.close()
    await_requests(served, 0, 0, 4)
    with served.complete("<|say|>", ENDLESS | {"prompt": "<|say|>"}, stream=True) as chunks:
        next(chunks)
    call = served.generate(**ENDLESS_CALL)
    next(call)
    call.cancel()
    await_requests(served, 0, 0, 6)
    with served.post_and_hold(ENDLESS | {"prompt": [7] * 300000}):  # leaves during its prefill
        await_requests(served, 1, 0, 6)
    await_requests(served, 0, 0, 7)
    wait_until(lambda: served.store.stats()["rpc_calls_running"] == 1)
    assert served.chat().choices[0].message.content == SAYING


def test_only_a_client_that_does_not_read_stalls(helixkv: Binary, scripted_model: Path) -> None:
    served = serve_model(helixkv, scripted_model, "--stall-timeout=1", "--max-batch=1")
    with served.post_and_hold(ENDLESS) as first:
        await_requests(served, 1, 0, 0)
        # It is silent for longer than the timeout, as the first is, but has nothing to read.
        with served.post_and_hold({"prompt": "<|say|>"}) as patient:
            await_requests(served, 1, 1, 0)
            patient.sendall(b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
            patient.settimeout(1.3)
            with pytest.raises(TimeoutError):
                patient.recv(1)
            first.close()
            patient.settimeout(PATIENCE_S)
            reply = b"".join(iter(lambda: patient.recv(4096), b""))
            assert reply.index(SAYING.encode()) < reply.index(b"tiers")


@pytest.mark.long_only
def test_a_stream_that_is_not_read_is_dropped(helixkv: Binary, scripted_model: Path) -> None:
    served = serve_model(helixkv, scripted_model, "--stall-timeout=1")
    with served.post_and_hold(ENDLESS | {"stream": True, "logprobs": 20}):
        await_requests(served, 0, 0, 1)


def test_one_connection_serves_many_requests(scripted: Served) -> None:
    with contextlib.closing(http.client.HTTPConnection(scripted.server.ready["http"], timeout=PATIENCE_S)) as link:
        ports = set()
        for fields, ending in [({"stream": True}, b"data: [DONE]\n\n"), ({}, b"}\n"), ({"n": 2}, b"}\n")] * 2:
            link.request("POST", "/v1/completions", iter([json.dumps({"prompt": "<|say|>"} | fields).encode()]))
            assert link.getresponse().read().endswith(ending)
            ports.add(link.sock.getsockname())
        assert len(ports) == 1


def test_a_stop_ends_the_requests_in_flight(helixkv: Binary, scripted_model: Path) -> None:
    served = serve_model(helixkv, scripted_model, "--max-batch=1")
    chunks = served.complete("", ENDLESS | {"prompt": "<|say|>"}, stream=True)
    call = served.generate(**ENDLESS_CALL)
    with served.post_and_hold(ENDLESS) as queued:
        await_requests(served, 1, 2, 0)
        served.server.stop()
        assert b" 503 " in queued.recv(100)
    with pytest.raises(openai.APIError, match="the server is stopping"):
        list(chunks)
    assert failure(list, call)[0] == grpc.StatusCode.UNAVAILABLE
