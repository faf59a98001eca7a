"""A node is cut off by a network that drops its packets. Each node, and etcd, has a network namespace; the clients are
in another, with a bridge between them all and no way out. The outer test runs the inner one there."""

import os
import signal
import subprocess
import sys

import pytest
from pool.load import Load, patiently
from pool.samples import BLOCK_BYTES, Code, names, sample
from support.binary import PATIENCE_S, wait_until
from support.etcd import Etcd
from support.grpc_client import failure
from support.pool import put_context

INSIDE = "POOL_TEST_HAS_ITS_OWN_NETWORK"
UNSHARE = ["unshare", "--map-root-user", "--net"]
BRIDGE = "ip link set lo up && ip link add hub type bridge && ip addr add 10.0.0.1/24 dev hub && ip link set hub up"
ENV = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", INSIDE: "1"}
WAYS = [slice(0, 1), slice(1, 2), slice(0, 2)]  # in which packets are lost: from the node, to it, and both


class Host:
    def __init__(self, number: int) -> None:
        self.ip = f"10.0.0.{number}"
        pipe = subprocess.PIPE
        self.holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo && exec cat"], stdin=pipe, stdout=pipe)
        self.holder.stdout.readline()
        self.launcher = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]
        link = f"ip link add name to{number} master hub up type veth peer name eth netns {self.holder.pid}"
        subprocess.run(link.split(), check=True)
        self.run(f"ip link set lo up && ip addr add {self.ip}/24 dev eth && ip link set eth up")

    def run(self, script: str) -> None:
        subprocess.run([*self.launcher, "sh", "-c", script], check=True)


def set_cut(host: Host, others: list[Host], ways: slice, is_cut: bool) -> None:
    """Frames go to a card that does not exist, so nobody is told of a failure."""
    for other in others:
        for source, target in [(host, other), (other, host)][ways]:
            change = f"replace {target.ip} lladdr 02:00:00:00:00:99" if is_cut else f"del {target.ip}"
            source.run(f"ip neigh {change} dev eth")


def check_plaintext(pool):
    """A server on loopback would still send the secret to the members that it dials."""
    flags, pool.flags = pool.flags, [pool.secret_flag()]
    local = pool.prepare(disk="0")
    pool.flags, pool.nodes = flags, pool.nodes[:-1]
    assert "secret would go to the member at 10.0.0." in local.refusal()
    local.flags.append("--allow-plaintext")
    local.start().stop()
    pool.await_members()


def cut_off(pool, long):
    hosts = [Host(number) for number in range(2, 6)]
    pool.etcds = [Etcd(pool.directory, host=hosts[3].ip)]
    pool.etcd.launcher = hosts[3].launcher
    pool.peer_timeout_s, pool.flags = 1, [pool.secret_flag(), "--allow-unauthenticated"]
    for host in hosts[:3]:
        node = pool.prepare(host=host.ip)
        node.binary.launcher = host.launcher
        node.start()
    pool.await_members()
    pool.nodes[0].client.create(BLOCK_BYTES)
    check_plaintext(pool)
    with Load(pool.nodes, pause_s=0.001 if long else 0.1) as load:
        for number in range(9 if long else 1):
            lonely, host, seed = pool.nodes[number % 3], hosts[number % 3], 100 + number
            others, rest = [n for n in pool.nodes if n is not lonely], [h for h in hosts if h is not host]
            patiently(put_context, lonely.client, "doomed", *sample(seed))
            load.await_more()
            ways = WAYS[(number + number // 3) % 3]
            set_cut(host, rest, ways, True)
            load.check_kept(others)
            code, text = failure(put_context, lonely.client, "lonely", *sample(99))
            assert code == Code.UNAVAILABLE and "etcd" in text, text
            pool.await_members(others)
            patiently(lambda client=others[0].client: client.call("DeleteContext", name="doomed"))
            load.await_more()
            load.check_all(others)
            set_cut(host, rest, ways, False)
            pool.await_replicated()
            wait_until(lambda client=lonely.client, seed=seed: client.get(sample(seed)[0])[0] == 0)
            assert not {"doomed", "lonely"} & set(names(lonely.client))
            load.check_all(pool.nodes)


@pytest.mark.plain_only
def test_a_node_is_cut_off_under_load(request, build_dir, tmp_path, long):
    if INSIDE in os.environ:
        return cut_off(request.getfixturevalue("pool"), long)
    trial = " ".join([*UNSHARE, "sh -c", f"'{BRIDGE} && ip link add name one type veth && unshare --net true'"])
    tried = subprocess.run(trial, shell=True, env=ENV, capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"this host allows no network of our own: {tried.stderr.strip()}")
    inner = [sys.executable, "-m", "pytest", "-qs", "--tb=short", __file__, f"--build-dir={build_dir}"]
    inner += [f"--basetemp={tmp_path / 'inner'}", *["--long"] * long]
    command = [*UNSHARE, "sh", "-c", f'{BRIDGE} && exec "$@"', "sh", *inner]
    with subprocess.Popen(command, env=ENV, start_new_session=True) as process:
        try:
            assert process.wait((10 if long else 3) * PATIENCE_S) == 0
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
