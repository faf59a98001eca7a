"""Servers that share a prefix of a bucket, and KV for them."""

import contextlib
import shutil

import helixkv
import numpy as np
from support.binary import PATIENCE_S, Binary, wait_until
from support.relay import Relay
from support.s3 import isolated

SPEC = helixkv.Spec(layers=4, kv_heads=2, head_dim=64, dtype="bf16")
BLOCK_BYTES = 4 * 2 * 2 * 16 * 64 * 2


def chain_of(number, blocks, namespace="ns"):
    return helixkv.Chain(namespace, range(number * 100_000, number * 100_000 + 16 * blocks))


def noise(seed, blocks):
    """It does not compress, so it can be sought in the objects."""
    return np.random.default_rng(seed).bytes(blocks * BLOCK_BYTES)


def values(seed, blocks):
    """Normal numbers in bf16, which compress about as KV does."""
    numbers = np.random.default_rng(seed).standard_normal(blocks * BLOCK_BYTES // 2, np.float32)
    return (numbers.view(np.uint32) >> 16).astype(np.uint16).tobytes()


def read(client, chain, **options):
    return client.get(chain, **options).data.tobytes()


def read_context(client, name):
    return read(client, client.get_context(name)[1])


class Host:
    """A server that keeps its data directory from one start to the next."""

    def __init__(self, binary, flags, budgets):
        self.binary, self.flags, self.budgets, self.client = binary, flags, budgets, None

    def start(self, **access):
        self.close_client()
        self.server = self.binary.serve(*self.flags, **self.budgets)
        self.client = helixkv.Client(self.server.address, timeout=PATIENCE_S, **access)
        return self

    def close_client(self):
        if self.client:
            self.client.close()

    def stat(self, name):
        return self.client.stats()[f"object_{name}"]

    def settle(self):
        """Until the bucket answers, and has all this server's writes and deletes."""
        names = ["object_queued_blocks", "object_pending_deletes", "object_degraded"]
        wait_until(lambda: not any(map(self.client.stats().get, names)))

    def refresh(self):
        self.client.list_contexts()


class Site:
    def __init__(self, program, directory, prefix):
        self.program, self.directory, self.prefix = program, directory, prefix
        self.hosts, self.relays = [], []

    def flags(self, budget="256MiB", timeout=60):
        return [f"--object-url={self.prefix.url}", f"--object-budget={budget}", f"--object-timeout={timeout}"]

    def environment(self, base, relay=None):
        minio = self.prefix.minio
        return isolated(base) | minio.keys | {"AWS_ENDPOINT_URL": f"http://{relay.address}" if relay else minio.url}

    def relay(self):
        self.relays.append(Relay(self.prefix.minio.port))
        return self.relays[-1]

    def prepare(self, *flags, dram="32MiB", disk="0", relay=None, **options):
        directory = self.directory / f"host-{len(self.hosts)}"
        directory.mkdir()
        binary = Binary(self.program, directory)
        binary.env = self.environment(binary.env, relay)
        self.hosts.append(Host(binary, [*self.flags(**options), *flags], {"dram": dram, "disk": disk}))
        return self.hosts[-1]

    def start(self, *flags, spec=SPEC, **options):
        host = self.prepare(*flags, **options).start()
        if spec:
            host.client.create_namespace("ns", spec)
        return host

    def close(self):
        with contextlib.ExitStack() as stack:
            for relay in self.relays:
                stack.callback(relay.close)
            for host in self.hosts:
                stack.callback(shutil.rmtree, host.binary.data_dir, ignore_errors=True)
                stack.callback(host.binary.close)
                stack.callback(host.close_client)
