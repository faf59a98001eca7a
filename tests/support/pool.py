"""A pool of real servers around a real etcd. Tests get one from the fixture `pool`."""

import contextlib
import json
import shutil
import signal
import urllib.request
from pathlib import Path
from typing import Any

import grpc
from support.binary import PATIENCE_S, Binary, wait_until
from support.etcd import Etcd, free_port
from support.grpc_client import Client, pb
from support.relay import Relay

pool_pb, pool_services = grpc.protos_and_services("helixkv/v1/pool.proto")

SECRET = "the-pools-own-secret"
# grpcio would wait for seconds before it dials a restarted node again.
REDIAL = [(f"grpc.{name}_reconnect_backoff_ms", 100) for name in ["initial", "max"]]
REDIAL.append(("grpc.use_local_subchannel_pool", 1))


class Node:
    """A server that keeps its address, flags and data directory from one start to the next."""

    def __init__(self, binary: Binary, flags: list[Any], budgets: dict[str, str], host: str) -> None:
        self.binary, self.flags, self.budgets = binary, flags, budgets
        self.port = free_port()
        self.address = f"{host}:{self.port}"
        self.access: dict[str, Any] = {}  # the token and TLS of `client`

    def start(self) -> "Node":
        self.server = self.binary.serve(*self.flags, listen=self.address, **self.budgets)
        self.client = Client(self.address, REDIAL, **self.access)
        return self

    def refusal(self, status: int = 1) -> str:
        """The error of a start that must fail."""
        budgets = [f"--{name}={size}" for name, size in self.budgets.items()]
        place = [f"--listen={self.address}", f"--data-dir={self.binary.data_dir}"]
        return self.binary.run("serve", *place, *budgets, *self.flags, status=status).stderr

    @property
    def is_running(self) -> bool:
        return hasattr(self, "server") and self.server.process.returncode is None

    def stop(self) -> None:
        self.server.stop()

    def kill(self) -> None:
        self.server.kill()

    def freeze(self) -> None:
        self.server.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.server.process.send_signal(signal.SIGCONT)

    def call(self, method: str, **fields: Any) -> Any:
        """Of the Pool service."""
        metadata = [("authorization", f"Bearer {self.access['token']}")] if "token" in self.access else []
        request = getattr(pool_pb, method + "Request")(**fields)
        stub = pool_services.PoolStub(self.client.channel)
        return getattr(stub, method)(request, timeout=PATIENCE_S, metadata=metadata)

    def status(self) -> Any:
        return self.call("GetStatus")

    def member(self) -> Any:
        """Its own part of the status."""
        status = self.status()
        return next(member for member in status.members if member.id == status.self)

    def page(self, path: str) -> str:
        """This and the next two are for one that has --http."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.server.ready['http']}{path}", timeout=PATIENCE_S) as response:
            return response.read().decode()

    def health(self) -> dict[str, Any]:
        return json.loads(self.page("/health"))

    def calls(self) -> int:
        """How many it has served."""
        return next(int(line.split()[1]) for line in self.page("/metrics").splitlines() if "call_seconds_count" in line)

    def stat(self, name: str) -> int:
        return self.client.stats()[name]

    def owners(self, tokens: list[int], **chain: Any) -> list[list[str]]:
        """For each run, the members' addresses."""
        found = self.call("Locate", chain=self.client.chain(tokens, **chain))
        return [[found.addresses[owner] for owner in run.owners] for run in found.runs]


class Pool:
    """Change the attributes before the first node starts."""

    def __init__(self, program: Path, directory: Path) -> None:
        self.program, self.directory = program, directory
        self.etcds = [Etcd(directory)]
        self.replicas = 2
        self.peer_timeout_s = 30  # a test of failures lowers it
        self.flags: list[Any] = []  # for every node
        self.access: dict[str, Any] = {}
        self.nodes: list[Node] = []
        self.relays: list[Relay] = []

    @property
    def etcd(self) -> Etcd:
        return self.etcds[0]

    def secret_flag(self, secret: str = SECRET) -> str:
        path = self.directory / f"{secret}.txt"
        path.write_text(secret)
        path.chmod(0o600)
        return f"--pool-secret-file={path}"

    def prepare(self, *flags: Any, dram: str = "16MiB", disk: str = "128MiB", host: str = "127.0.0.1") -> Node:
        """A node that has not started."""
        if not self.etcd.process:
            self.etcd.start()
        directory = self.directory / f"node-{len(self.nodes)}"
        directory.mkdir()
        common = [f"--etcd={','.join(etcd.url for etcd in self.etcds)}", f"--replicas={self.replicas}"]
        common += [f"--peer-timeout={self.peer_timeout_s}", *self.flags]
        node = Node(Binary(self.program, directory), [*common, *flags], {"dram": dram, "disk": disk}, host)
        node.access = self.access
        self.nodes.append(node)
        return node

    def relay_etcd(self, node: Node) -> Relay:
        """Before it starts: the node reaches etcd through this."""
        self.relays.append(Relay(self.etcd.port))
        node.flags[0] = f"--etcd={self.relays[-1].address}"
        return self.relays[-1]

    def relay_members(self, node: Node) -> Relay:
        """Before it starts: the members reach the node through this."""
        self.relays.append(Relay(node.port))
        node.flags.append(f"--advertise={self.relays[-1].address}")
        return self.relays[-1]

    def start(self, count: int, *flags: Any, **budgets: str) -> list[Node]:
        """Adds nodes, and waits until all know of each other."""
        nodes = [self.prepare(*flags, **budgets).start() for _ in range(count)]
        self.await_members()
        return nodes

    @property
    def running(self) -> list[Node]:
        return [node for node in self.nodes if node.is_running]

    def await_members(self, nodes: list[Node] | None = None) -> None:
        """Until these, by default all that run, are the members that each of them knows."""
        nodes = nodes or self.running
        wait_until(lambda: all(node.stat("pool_members") == len(nodes) for node in nodes))

    def await_replicated(self, nodes: list[Node] | None = None) -> None:
        """And until every named context has all its replicas on them."""
        nodes = nodes or self.running
        self.await_members(nodes)
        wait_until(lambda: (status := nodes[0].status()).replicated and len(status.members) == len(nodes))

    def total(self, name: str) -> int:
        return sum(node.stat(name) for node in self.running)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for relay in self.relays:
                stack.callback(relay.close)
            for etcd in self.etcds:
                stack.callback(etcd.erase)
            for node in self.nodes:
                stack.callback(shutil.rmtree, node.binary.data_dir, ignore_errors=True)
                stack.callback(node.binary.close)


def put_context(client: Client, name: str, tokens: list[int], data: bytes, ttl_ms: int = 0, **chain: Any) -> Any:
    first, *rest = client.put_requests(tokens, data, **chain)
    first.context.CopyFrom(pb.ContextOptions(name=name, ttl_ms=ttl_ms))
    return client.stub.Put(iter([first, *rest]), timeout=PATIENCE_S)


def get_context(client: Client, name: str) -> tuple[list[int], bytes]:
    found = pb.GetContextResponse()
    for piece in client.call("GetContext", name=name):
        found.MergeFrom(piece)
    return list(found.chain.token_ids), b"".join(response.data for response in client.call("Get", chain=found.chain))
