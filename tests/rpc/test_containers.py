"""The same-host path between real users and namespaces, which share at most a folder."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import helixkv as hx
import numpy as np
import pytest
from helixkv._device import DeviceBuffer
from helixkv._local_socket import connect
from support.binary import PATIENCE_S
from support.grpc_client import Client
from support.paged_engine import PagedEngine
from support.tenants import serve_tenants, tenant, token_of

TESTS = Path(__file__).parents[1]
SERVER_USER, ENGINE_USER = 47470, 47471
NAMESPACES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--ipc"]
ROOTLESS = [*NAMESPACES, "--map-root-user"]
# Its ids are 0 inside, and every other user looks the same from there.
ROOTLESS_ON_HOSTS_NETWORK = [word for word in ROOTLESS if word != "--net"]


def as_user(user):
    return ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--pdeathsig=KILL"]


def allowed(launcher):
    tried = subprocess.run([*launcher, "true"], capture_output=True, text=True, check=False)
    if tried.returncode:
        pytest.skip(f"this host forbids `{' '.join(launcher)}`: {tried.stderr.strip()}")
    return launcher


@pytest.fixture
def volume(helixkv):
    """Every user can reach it, unlike pytest's folders, and it is where commands run."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        helixkv.directory, helixkv.data_dir = Path(name), Path(name) / "data"
        helixkv.directory.chmod(0o777)
        yield helixkv.directory
        helixkv.close()


def serve(helixkv, launcher, *flags, **options):
    tenants = helixkv.directory / "tenants.yaml"
    tenants.write_text(json.dumps({"tenants": [tenant("a"), tenant("b")]}))
    helixkv.launcher = allowed(launcher)
    return helixkv.serve("--tenants", tenants, *flags, **options)


def run_engine(helixkv, launcher, address, user, *emulator):
    """Whether each of the Python client's paths, and the C client's, went through shared memory."""
    token = {"HELIXKV_TOKEN": token_of("b", "operator")}
    command = [*allowed(launcher), sys.executable, TESTS / "rpc/contained_engine.py", address, str(user), *emulator]
    env = helixkv.env | token | {"PYTHONPATH": f"{TESTS}:{TESTS.parent / 'python'}"}
    if emulator:
        env["LD_LIBRARY_PATH"] = str(helixkv.directory)
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=PATIENCE_S, check=True)
    paths = json.loads(done.stdout)

    helixkv.launcher = launcher + (as_user(user) if user == ENGINE_USER else [])
    (helixkv.directory / "tokens").write_text(json.dumps(list(range(48))))
    flags = [f"--server={address}", "--namespace=ns", "--tokens=tokens", "--out=out", "--log-level=debug"]
    paths["c"] = ["through shared memory" in helixkv.run("get", *flags, env=token).stderr]
    assert (helixkv.directory / "out").read_bytes() == np.random.default_rng(0).integers(1, 256, 49152, "u1").tobytes()
    return {name for name, local in paths.items() if all(local)}


ALL_PATHS = {"buffer", "ring", "tensors", "c"}


def test_another_user_needs_no_setting(helixkv, volume):
    server = serve(helixkv, as_user(SERVER_USER))
    assert run_engine(helixkv, [], server.address, ENGINE_USER) == ALL_PATHS


def test_a_rootless_container_on_the_hosts_network(helixkv, volume):
    server = serve(helixkv, as_user(SERVER_USER))
    assert run_engine(helixkv, ROOTLESS_ON_HOSTS_NETWORK, server.address, 0) == ALL_PATHS


def test_containers_that_mount_a_volume_at_different_paths(helixkv, volume):
    (volume / "run").mkdir()
    (volume / "run").chmod(0o777)
    (volume / "mount").mkdir()
    listen = f"unix:{volume}/run/grpc"
    server = serve(helixkv, NAMESPACES + as_user(SERVER_USER), "--socket-access=all", listen=listen)
    mount = f'mount --bind {volume}/run {volume}/mount && mount -t tmpfs none {volume}/run && exec "$@"'
    try:
        paths = run_engine(helixkv, [*NAMESPACES, "sh", "-c", mount, "-"], f"unix:{volume}/mount/grpc", ENGINE_USER)
    finally:
        server.kill()  # unshare passes no signal on
    assert paths == ALL_PATHS


def test_an_advertised_socket_outlasts_a_crash_and_not_a_stop(helixkv, volume):
    flag, listen = f"--local-socket={volume}/shared", f"unix:{volume}/grpc"
    serve(helixkv, [], flag, listen=listen).kill()
    server = serve(helixkv, [], flag, listen=listen)
    assert "--local-socket: cannot listen" in helixkv.error(
        "serve", flag, "--disk=0", "--listen=127.0.0.1:0", "--log-level=error"
    )
    assert not (volume / "grpc.local").exists()
    assert run_engine(helixkv, ROOTLESS, listen, 0) == ALL_PATHS
    server.stop()
    assert not (volume / "shared").exists()


def test_a_file_in_place_of_the_unadvertised_socket_leaves_the_abstract_one(helixkv):
    (helixkv.directory / "s.local").write_text("mine")
    server = helixkv.serve(listen=f"unix:{helixkv.directory}/s")
    with hx.Client(server.address) as client:
        client.create_namespace("pages", hx.Spec(opaque_block_bytes=4096))
        assert client.put(hx.Chain("pages", keys=[b"first"]), bytes(4096)).local
    server.stop()
    assert (helixkv.directory / "s.local").read_text() == "mine"


def test_bad_flags(helixkv):
    (helixkv.directory / "notes").write_text("mine")
    for flag, words, status in [
        ("--local-socket=here", "absolute path", 2),
        ("--socket-access=all", "needs --listen unix:PATH", 2),
        ("--local-socket=/" + "x" * 200, "1 to 107 bytes", 1),
        (f"--local-socket={helixkv.directory}/notes", "--local-socket", 1),
    ]:
        assert words in helixkv.error(
            "serve", flag, "--disk=0", "--listen=127.0.0.1:0", "--log-level=error", status=status
        )
    assert (helixkv.directory / "notes").read_text() == "mine"


@pytest.mark.plain_only  # the engine's Python would need the sanitizer's runtime
def test_gpu_memory_of_another_user_and_network(helixkv, volume, emulate):
    allowed(as_user(ENGINE_USER))
    server = serve(helixkv, [], "--socket-access=all", listen=f"unix:{volume}/grpc", env=emulate())
    library = shutil.copy(emulate()["LD_PRELOAD"], volume)
    assert run_engine(helixkv, ["unshare", "--net"], server.address, ENGINE_USER, library) == ALL_PATHS | {"gpu"}


@pytest.mark.plain_only
def test_a_tenant_cannot_register_anothers_gpu_memory(helixkv, emulate, monkeypatch):
    server = serve_tenants(helixkv, [tenant("a"), tenant("b")], env=emulate())
    monkeypatch.setenv("HELIXKV_TOKEN", token_of("a", "operator"))
    sizes = {"l": 2, "p": 5, "b": 1, "h": 2, "t": 16, "d": 64}
    engine = PagedEngine(server, [("lpbthd", "<u2")] * 2, sizes, emulate()["LD_PRELOAD"])
    same, other = (DeviceBuffer(hx.Client(server.address, token=token_of(name)), engine.described) for name in "ab")
    assert same.offer()
    assert not other.offer() and "another tenant" in other.refusal


class StandIn(threading.Thread):
    """Listens where the server's socket was, and answers each client's first packet in one of three ways."""

    def __init__(self, path, way):
        super().__init__(daemon=True)
        self.server, self.way, self.packets = str(path.rename(path.with_name("moved"))), way, []
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(str(path))
        self.listener.listen()
        self.start()

    def answer(self, packet, fds):
        if self.way == "accepts":
            return b"\0" + packet[1:]
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as onward:
            onward.connect(self.server)
            socket.send_fds(onward, [packet], fds if self.way == "passes on" else [onward.fileno()])
            return onward.recv(1024)

    def run(self):
        for _ in range(3):  # Python's buffer and ring, and C
            with self.listener.accept()[0] as link:
                while (received := socket.recv_fds(link, 1024, 1))[0]:
                    self.packets.append(received[0])
                    link.send(self.answer(*received[:2]))
                    os.close(received[1][0])
        self.listener.close()


@pytest.mark.parametrize("way", ["accepts", "passes on", "passes on with its own end"])
def test_another_program_at_the_servers_socket_gets_nothing(helixkv, volume, way):
    server = serve(helixkv, [], listen=f"unix:{volume}/grpc")
    stand_in = StandIn(volume / "grpc.local", way)
    assert run_engine(helixkv, ROOTLESS, server.address, 0) == set()
    assert {packet[0] for packet in stand_in.packets} == {4}  # challenges, and no registration


def test_a_wrong_ticket_gets_no_proof(helixkv, volume):
    place = Client(helixkv.serve(f"--local-socket={volume}/shared").address).call("GetLocalSocket")
    place.name = "helixkv-elsewhere"
    connect(place, time.monotonic() + PATIENCE_S).close()
    place.ticket = bytes(16)
    with pytest.raises(ConnectionError, match="not signed with a ticket"):
        connect(place, time.monotonic() + PATIENCE_S)


def test_a_user_without_a_ticket_leaves_room_for_others(helixkv, volume):
    server = serve(helixkv, as_user(SERVER_USER))
    place = Client(server.address, token=token_of("a")).call("GetLocalSocket")
    links = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(65)]
    for link in links:
        link.connect("\0" + place.name)
    links[-1].settimeout(PATIENCE_S)
    assert b"64 connections" in links[-1].recv(1024)
    assert run_engine(helixkv, [], server.address, ENGINE_USER) == ALL_PATHS
    for link in links:
        link.close()
