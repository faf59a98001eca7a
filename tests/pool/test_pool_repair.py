"""Repair of many named contexts, and its limit on bandwidth. bench/pool_repair.py has its speed."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pool.load import patiently
from pool.samples import SIZE, check_contexts, names, put_contexts, sample, start
from support.binary import wait_until
from support.grpc_client import MIB
from support.pool import get_context, put_context

METRIC = "helixkv_pool_restored_bytes"


def restored_bytes(node):
    """Over HTTP, which counts as no call."""
    return next(int(line.split()[1]) for line in node.page("/metrics").splitlines() if line.startswith(METRIC))


@pytest.mark.plain_only
def test_many_contexts_take_few_calls(pool, long):
    """Each shard that is restored costs one call, to read it."""
    pool.peer_timeout_s, count = 2, 2500 if long else 150
    leaving, *staying = start(pool, 3, "--http=127.0.0.1:0", disk="1GiB")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: patiently(put_context, leaving.client, f"c{n}", *sample(n, 2)), range(count)))
    lost = sum(leaving.address in leaving.owners(sample(seed, 2)[0])[0] for seed in range(count))
    before = staying[0].calls()
    leaving.stop()
    wait_until(lambda: sum(restored_bytes(node) for node in staying) == lost * len(sample(0, 2)[1]))
    assert staying[0].calls() - before < count
    pool.await_replicated()
    staying[0].kill()
    assert all(get_context(staying[1].client, f"c{seed}") == sample(seed, 2) for seed in range(count))


@pytest.mark.plain_only
def test_repair_keeps_to_the_bandwidth_and_a_delete_does_not_wait_for_it(pool):
    pool.peer_timeout_s = 2
    old = start(pool, 2)
    put_contexts(old[0].client, range(6))
    old[1].stop()
    [new] = pool.start(1, "--repair-bandwidth=2MiB")
    wait_until(lambda: new.stat("pool_restored_bytes"))
    began, first = time.monotonic(), new.stat("pool_restored_bytes")
    patiently(lambda: old[0].client.call("DeleteContext", name="c5"))
    while not old[0].status().replicated:
        assert new.stat("pool_restored_bytes") - first <= 2 * MIB * (time.monotonic() - began + 0.5)
        time.sleep(0.05)
    assert new.stat("pool_restored_bytes") >= 5 * SIZE and new.client.get(sample(5)[0]) == (0, b"")
    old[0].kill()
    check_contexts([new], range(5))
    assert names(new.client) == [f"c{seed}" for seed in range(5)]


def test_a_bandwidth_without_a_unit_is_refused(pool):
    assert "such as 200MiB" in pool.prepare("--repair-bandwidth=200").refusal(status=2)
