"""Half-open partitions and damaged calls between members, on each transport, while contexts change and members join
and drain. No client may see a wrong byte, and no named context may be lost."""

import functools
import time

import grpc
import pytest
from pool.load import Load, patiently
from pool.samples import BLOCK_BYTES, SHARD_BLOCKS
from support.binary import wait_until
from support.grpc_client import context

# Each one's flags, the size of block that makes a shard large enough for it, and what counts its bytes.
TRANSPORTS = {
    "grpc": ([], BLOCK_BYTES, "pool_hit_bytes"),
    "tls": ([], BLOCK_BYTES, "pool_hit_bytes"),
    "stripes": (["--stripes=4"], 16 * BLOCK_BYTES, "rpc_striped_bytes"),
    "ucx_shm": (["--ucx=shm"], BLOCK_BYTES, "rpc_ucx_bytes"),
    "ucx_loopback": (["--ucx=loopback"], BLOCK_BYTES, "rpc_ucx_bytes"),
}
LONG_ONLY = ["grpc", "stripes", "ucx_loopback"]


class Network:
    """Starts members whose calls to each other go through rpc/transport/faults.h."""

    def __init__(self, pool, flags) -> None:
        self.pool, self.flags, self.etcd_relays = pool, flags, {}

    def start(self):
        node = self.pool.prepare(*self.flags, dram="32MiB", disk="256MiB")
        node.binary.env["HX_FAULTS"] = str(node.binary.directory / "faults")
        self.etcd_relays[node] = self.pool.relay_etcd(node)
        self.set_faults(node, [])
        return node.start()

    @staticmethod
    def set_faults(caller, lines) -> None:
        draft = caller.binary.directory / "faults.new"
        draft.write_text("".join(f"{line}\n" for line in lines))
        draft.rename(draft.with_suffix(""))

    def others(self, node):
        return [other for other in self.pool.running if other is not node]

    def isolate(self, node, as_caller, as_callee) -> None:
        self.set_faults(node, [f"{other.address} {as_caller}" for other in self.others(node)])
        for other in self.others(node):
            self.set_faults(other, [f"{node.address} {as_callee}"])

    def mute(self, node) -> None:
        """It hears the members, and they hear nothing of it."""
        self.isolate(node, "drop-requests", "drop-responses")

    def deafen(self, node) -> None:
        self.isolate(node, "drop-responses", "drop-requests")

    def deafen_to_etcd(self, node) -> None:
        self.etcd_relays[node].drop_responses()

    def damage(self, _) -> None:
        for node in self.pool.running:
            self.set_faults(node, ["* flip 0.05", "* break 0.005", "* delay 0.1"])

    def mend(self) -> None:
        for node in self.pool.running:
            self.set_faults(node, [])
            self.etcd_relays[node].mend()


def use_tls(pool, pki) -> None:
    ca, certificate, key = (pki / name for name in ["ca.pem", "client.pem", "client.key"])
    pool.flags = [f"--tls-cert={pki / 'server.pem'}", f"--tls-key={pki / 'server.key'}", f"--tls-client-ca={ca}"]
    pool.access = {"tls": grpc.ssl_channel_credentials(ca.read_bytes(), key.read_bytes(), certificate.read_bytes())}


def endure(network, load, fault, victim) -> None:
    """For longer than a lease, and for longer than repair waits."""
    fault(victim)
    time.sleep(2.5 * network.pool.peer_timeout_s)
    load.check_kept(network.others(victim))
    network.mend()


def replace_a_member(network, load, faults) -> None:
    pool = network.pool
    leaving, *staying = pool.running
    new = network.start()
    endure(network, load, faults[0], new)
    wait_until(lambda: leaving.status().etcd_reachable)
    patiently(leaving.call, "Drain")
    with load.paused():
        load.targets = [*staying, new]
    for number, fault in enumerate(faults[1:]):
        endure(network, load, fault, [leaving, *staying][number % 3])
    load.await_more()
    with load.paused():
        pool.await_replicated()
        wait_until(lambda: not leaving.member().contexts)
    leaving.stop()


@pytest.mark.sanitized_with(transport=["ucx_shm"])
@pytest.mark.parametrize(
    "transport", [pytest.param(name, marks=[pytest.mark.long_only] * (name in LONG_ONLY)) for name in TRANSPORTS]
)
def test_half_open_partitions_under_load(pool, pki, long, transport):
    flags, block_bytes, counter = TRANSPORTS[transport]
    pool.peer_timeout_s = 1
    if transport == "tls":
        use_tls(pool, pki)
    network = Network(pool, flags)
    nodes = [network.start() for _ in range(3)]
    pool.await_members()
    patiently(nodes[0].client.create, block_bytes)
    blocks = SHARD_BLOCKS * (2 if block_bytes == BLOCK_BYTES else 1) + 8
    sample = functools.lru_cache(16)(functools.partial(context, blocks, block_bytes))
    faults = [network.mute, network.deafen, network.damage, network.deafen_to_etcd]
    with Load(nodes, pause_s=0.01 if long else 0.3, sample=sample) as load:
        for lap in range(4 if long else 1):
            replace_a_member(network, load, faults[lap:] + faults[:lap])
            load.check_all(pool.running)
        assert pool.total(counter) and pool.total("pool_peer_failures")
        with load.paused():
            pool.await_replicated()
            killed, *load.targets = pool.running
            killed.kill()
        load.check_all(load.targets)
