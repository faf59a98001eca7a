"""The Debian package, unpacked outside the checkout, and the unit and seccomp profile that confine its program."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support.binary import PATIENCE_S
from support.grpc_client import KIB, Client, context

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.plain_only


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, timeout=PATIENCE_S, **options)


def need(tool):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")


@pytest.fixture(scope="module")
def installed(build_dir, tmp_path_factory):
    need("dpkg-shlibdeps")
    root = tmp_path_factory.mktemp("installed")
    package = output_of(ROOT / "deploy/debian/build", build_dir, root).strip()
    assert "libgrpc" in output_of("dpkg-deb", "--field", package, "Depends")
    output_of("dpkg-deb", "--extract", package, root)
    return root


def test_the_package_generates_serves_and_links(helixkv, installed, tiny_models, tmp_path):
    helixkv.path = installed / "usr/bin/helixkv"
    assert str(ROOT) not in output_of("readelf", "--dynamic", helixkv.path, installed / "usr/lib/libhelixkv.so")
    request = ("generate", f"--model={tiny_models['qwen3']}", f"--prompt={'#' * 40}", "--data-dir=kv", "--disk=8MiB")
    assert [helixkv.json(*request)["cached_tokens"] for _ in range(2)] == [0, 32]

    server = helixkv.serve(f"--config={installed}/etc/helixkv/helixkv.yaml", "--http=127.0.0.1:0")
    example = re.search("```c\n(.*?)```", (ROOT / "docs/guides/clients.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.c").write_text(example)
    env = os.environ | {"PKG_CONFIG_PATH": f"{installed}/usr/lib/pkgconfig", "LD_LIBRARY_PATH": f"{installed}/usr/lib"}
    flags = output_of("pkg-config", "--cflags", "--libs", "helixkv", env=env).split()
    output_of("cc", "example.c", *flags, "-o", "example", cwd=tmp_path)
    assert output_of(tmp_path / "example", server.address, env=env) == "matched 32 tokens, same bytes\n"
    protos = output_of("pkg-config", "--variable=protodir", "helixkv", env=env).strip()
    output_of("protoc-c", f"-I{protos}", f"--c_out={tmp_path}", *Path(protos).glob("helixkv/v1/*.proto"))


def test_the_package_embeds_a_store(installed, tmp_path):
    env = os.environ | {"PKG_CONFIG_PATH": f"{installed}/usr/lib/pkgconfig"}
    flags = output_of("pkg-config", "--cflags", "--libs", "helixkv", "cmocka", env=env).split()
    flags += [f"-Wl,-rpath,{installed}/usr/lib", f'-DHX_COMMAND="{installed}/usr/bin/helixkv"', "-D_GNU_SOURCE"]
    output_of("cc", f"-I{ROOT}", ROOT / "tests/client/test_embedded.c", *flags, "-o", "embedded", cwd=tmp_path)
    output_of(tmp_path / "embedded", cwd=tmp_path)


def calls_in(group):
    lines = [line.strip() for line in output_of("systemd-analyze", "syscall-filter", group).splitlines()[1:]]
    return {
        call for line in lines if line and line[0] != "#" for call in (calls_in(line) if line[0] == "@" else [line])
    }


def test_the_unit_is_valid_and_hardened(installed):
    need("systemd-analyze")
    unit = installed / "helixkv.service"
    text = (installed / "usr/lib/systemd/system/helixkv.service").read_text()
    unit.write_text(text.replace("ExecStart=", f"ExecStart={installed}/usr/bin/"))
    assert "helixkv" not in output_of("systemd-analyze", "verify", "--man=no", unit, stderr=subprocess.STDOUT)
    output_of("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_the_filters_allow_every_call_that_a_server_makes(helixkv, tiny_models, tmp_path):
    need("strace")
    helixkv.launcher = ["strace", "--follow-forks", "--summary-only", "--summary-columns=name", "--output=calls"]
    server = helixkv.serve(f"--model={tiny_models['qwen3']}", "--device=cpu", "--http=127.0.0.1:0", disk="16MiB")
    helixkv.launcher = []
    client, (tokens, data) = Client(server.address), context(4, 64 * KIB)
    client.create(64 * KIB)
    client.put(tokens, data, durable=True)
    (tmp_path / "tokens.json").write_text(json.dumps(tokens))
    helixkv.run("get", f"--server={server.address}", "--namespace=ns", "--tokens=tokens.json", "--out=back")
    helixkv.run("context", "create", "doc", f"--server={server.address}", f"--prompt-file={ROOT}/.clang-tidy")
    helixkv.run("context", "delete", "doc", f"--server={server.address}", "--purge")
    os.kill(int(Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text()), signal.SIGTERM)
    assert server.process.wait(PATIENCE_S) == 0

    made = set(re.findall(r"^ *([a-z]\w+) *$", (tmp_path / "calls").read_text(), re.MULTILINE)) - {"syscall", "total"}
    assert {"io_uring_setup", "fdatasync", "recvmsg"} <= made
    rules = json.loads((ROOT / "deploy/docker/seccomp.json").read_text())["syscalls"]
    assert made - {name for rule in rules for name in rule["names"]} <= {"clone3"}
    need("systemd-analyze")
    assert not made - (calls_in("@system-service") - calls_in("@privileged"))
