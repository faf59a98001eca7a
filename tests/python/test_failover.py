"""What the connectors share, against real servers that refuse, die, hang and return."""

import json
import logging
import signal
import threading

import helixkv as hx
import prometheus_client as prometheus
import pytest
from helixkv._connector import Options, Space
from helixkv._counters import Counters, Exporter, merged
from helixkv._failover import BestEffort, addresses
from support.binary import PATIENCE_S, has_halted, wait_until

BLOCK = 4096
SPACE = Space.of("model", hx.Spec(opaque_block_bytes=BLOCK, fingerprint=bytes(32)))
CHAIN = hx.Chain(SPACE.name, keys=[b"a", b"b"])
log = logging.getLogger("test")


def connect(*servers, timeout=PATIENCE_S):
    return BestEffort(Options.read({"server": [each.address for each in servers], "timeout": timeout}), log, "loads")


def save(store, value):
    def action():
        rows = store.staging(BLOCK)[:2]
        rows[:] = value
        return store.client.put(CHAIN, rows).local

    return store.attempt(SPACE, action, False)


def load(store, between=lambda: None):
    """The value of each block, fetched one at a time and straight into a registered buffer."""

    def action():
        values = []
        for block in range(2):
            row = store.staging(BLOCK)[0]
            found = store.client.get(CHAIN, row, part=hx.Part(first_block=block, blocks=1))
            assert found.local
            values += set(row.tolist()) if found.tokens else []
            between()
        return values

    return store.attempt(SPACE, action, None)


def freeze(server):
    server.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: has_halted(server.process.pid))


@pytest.fixture
def servers(helixkv):
    """Three that are no pool, and have other bytes under the same keys: their numbers."""
    servers = [helixkv.serve() for _ in range(3)]
    for number, server in enumerate(servers):
        assert save(connect(server), number)
    return servers


def test_addresses_are_a_list_or_have_commas(monkeypatch):
    monkeypatch.setenv("HELIXKV_SERVER", "c:3, d:4")
    assert addresses(" a:1,unix:/b ,a:1") == addresses(["a:1", "unix:/b"]) == ["a:1", "unix:/b"]
    assert [client.address for client in BestEffort(Options(), log, "").clients] == ["c:3", "d:4"]
    for server, cause in [("a:1,", "one is empty"), ([], "a list of one or more"), ([7], "strings"), ("a:1,b", "'b'")]:
        with pytest.raises(hx.InvalidError, match=cause):
            BestEffort(Options.read({"server": server}), log, "")
    with pytest.raises(hx.InvalidError, match="a client has one server"):
        hx.Client()


def test_a_load_starts_again_when_its_server_dies(servers):
    store = connect(*servers)
    assert load(store) == [0, 0]
    assert load(store, servers[0].kill) == [1, 1]
    servers[1].kill()
    assert load(store) == load(store) == [2, 2]
    assert store.counters.take() == {"failures:unavailable": [2], "failovers": [2]}
    servers[2].kill()
    assert load(store) is None


def test_hung_servers_share_one_timeout(servers, monkeypatch):
    store, waits = connect(*servers, timeout=4), []
    assert load(store) == [0, 0]
    freeze(servers[0])
    freeze(servers[1])
    reclaim = hx._shared.Registration.reclaim
    monkeypatch.setattr(hx._shared.Registration, "reclaim", lambda self, s: waits.append(s) or reclaim(self, s))
    limits = []

    def action():
        limits.append(hx._channel.call_limit.get())
        return store.client.get(CHAIN, store.staging(BLOCK)).data[0]

    assert store.attempt(SPACE, action, None) == 2
    assert limits == [2, 1, 1] and 1 not in waits
    assert load(store) == [2, 2]
    assert store.counters.take() == {"failures:timeout": [2], "failovers": [2]}

    servers[0].process.send_signal(signal.SIGCONT)
    wait_until(lambda: load(store) == [0, 0])
    assert not store.counters.take()  # only probes met the hung ones


def test_a_preferred_server_that_restarts_gets_the_namespace_and_buffers(helixkv, servers):
    store = connect(*servers[:2])
    servers[0].kill()
    assert load(store) == [1, 1]
    helixkv.serve(listen=servers[0].address)
    wait_until(lambda: load(store) == [])
    assert save(store, 9) and load(store) == [9, 9]
    assert load(connect(servers[1])) == [1, 1]


def test_a_name_that_means_other_kv_on_the_next_server_is_not_used(servers):
    spec, other = (hx.Spec(opaque_block_bytes=BLOCK, fingerprint=bytes([n]) * 32) for n in (1, 2))
    clients = [hx.Client(server.address) for server in servers[:2]]
    for client, own in zip(clients, (spec, other), strict=True):
        client.put(hx.Chain(client.find_namespace("model", own).name, keys=[b"a"]), bytes(BLOCK))
    store = BestEffort(clients, log, "load", raises=(hx.InvalidError,), always_tries=True)

    def look_up(key=b"a"):
        return store.client.lookup(hx.Chain(store.namespace("model", spec), keys=[key])).tokens

    assert store.attempt(None, look_up, None) == 1
    servers[0].kill()
    assert store.attempt(None, look_up, None) == 0
    with pytest.raises(hx.InvalidError):
        store.attempt(None, lambda: look_up(b""), None)


@pytest.mark.parametrize(("error", "cause"), [(hx.BusyError(), "busy"), (KeyError(), "connector")])
def test_what_no_other_server_would_cure_only_pauses(servers, error, cause):
    store = connect(*servers)

    def fail():
        raise error

    assert store.attempt(SPACE, fail, "miss") == "miss"
    assert store.counters.take() == {f"failures:{cause}": [1]}
    wait_until(lambda: load(store) == [0, 0])


def test_threads_keep_to_their_own_server(servers):
    store, results = connect(*servers), []

    def work():
        results.extend(load(store) for _ in range(50))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    wait_until(lambda: results)
    servers[0].kill()
    for thread in threads:
        thread.join()
    assert len(results) == 200 and all(each in ([0, 0], [1, 1]) for each in results)


def test_counts_of_several_ranks_reach_a_registry():
    ranks = [Counters(), Counters()]
    for counters in ranks:
        counters.looked_up(5, hx.Match(tokens=3, device_tokens=0, dram_tokens=1, disk_tokens=2), tokens_per_key=16)
        counters.looked_up(7, None)
        with counters.timing("load") as moved:
            moved.bytes += 100
        with counters.timing("save"):
            counters.failed(hx.DeadlineError())
    registry = prometheus.CollectorRegistry()
    kinds = [
        lambda kind=kind, **rest: kind(registry=registry, **rest) for kind in (prometheus.Counter, prometheus.Histogram)
    ]
    Exporter("x_", ["engine"], *kinds).export(json.loads(json.dumps(merged(*(each.take() for each in ranks)))), [0])
    for name, labels, value in [
        ("asked_tokens_total", {}, 174),
        ("hit_tokens_total", {"tier": "dram"}, 32),
        ("hit_tokens_total", {"tier": "disk"}, 64),
        ("load_bytes_total", {}, 200),
        ("load_seconds_count", {}, 2),
        ("save_seconds_count", {}, 0),
        ("failures_total", {"cause": "timeout"}, 2),
        ("failures_total", {"cause": "lost"}, 0),
    ]:
        assert registry.get_sample_value(f"x_{name}", {"engine": "0", **labels}) == value, name
    assert not ranks[0].take()
