"""TLS and mutual TLS, with certificates from openssl, for stock grpcio and for the commands."""

import json
from pathlib import Path

import grpc
import helixkv as hx
import pytest
from support.binary import Binary
from support.grpc_client import KIB, Client, context, failure
from support.relay import Relay
from support.tenants import serve_tenants, tenant, token_of, write_tenants

TOKENS, DATA = context(8, 256 * KIB)


def serving(pki: Path, certificate: str = "server.pem", key: str = "server.key") -> list[str]:
    return [f"--tls-cert={pki / certificate}", f"--tls-key={pki / key}"]


def credentials(pki: Path, name: str | None = None) -> grpc.ChannelCredentials:
    identity = [(pki / f"{name}.{kind}").read_bytes() for kind in ["key", "pem"]] if name else []
    return grpc.ssl_channel_credentials((pki / "ca.pem").read_bytes(), *identity)


def test_tls_with_tokens(helixkv: Binary, pki: Path, tmp_path: Path) -> None:
    server = serve_tenants(helixkv, [tenant("a")], *serving(pki))
    client = Client(server.address, token=token_of("a"), tls=credentials(pki))
    client.create(256 * KIB)
    client.put(TOKENS, DATA)
    assert failure(Client(server.address, tls=credentials(pki)).stats)[0] == grpc.StatusCode.UNAUTHENTICATED
    assert failure(Client(server.address, token=token_of("a")).stats)[0] == grpc.StatusCode.UNAVAILABLE

    (tmp_path / "tokens.json").write_text(json.dumps(TOKENS))
    at, trust = ["--server", server.address, "--token", token_of("a")], f"--tls-ca={pki}/ca.pem"
    helixkv.run("get", *at, trust, "--namespace=ns", "--tokens=tokens.json", "--out=out", "--grpc-only")
    assert (tmp_path / "out").read_bytes() == DATA
    assert "whether it wants TLS" in helixkv.error("stats", *at)
    for wrong in ["--tls", f"--tls-ca={pki}/rogue.pem"]:
        assert "from an authority in --tls-ca" in helixkv.error("stats", *at, wrong)
    assert "holds no certificate" in helixkv.error("stats", *at, f"--tls-ca={pki}/ca.key")


def test_a_certificate_for_another_host_is_refused(helixkv: Binary, pki: Path) -> None:
    server = helixkv.serve(*serving(pki, "rogue.pem", "rogue.key"))
    error = helixkv.error("stats", "--server", server.address, f"--tls-ca={pki}/rogue.pem")
    assert "use a host name that is in the server's certificate" in error


def test_mutual_tls(helixkv: Binary, pki: Path) -> None:
    server = helixkv.serve(*serving(pki), f"--tls-client-ca={pki}/ca.pem")
    assert Client(server.address, tls=credentials(pki, "client")).stats()
    for name in [None, "rogue"]:
        assert failure(Client(server.address, tls=credentials(pki, name)).stats)[0] == grpc.StatusCode.UNAVAILABLE

    def identity(name: str) -> list[str]:
        return [f"--tls-client-cert={pki}/{name}.pem", f"--tls-client-key={pki}/{name}.key"]

    stats = ["stats", "--server", server.address, f"--tls-ca={pki}/ca.pem"]
    helixkv.run(*stats, *identity("client"))
    assert "--tls-client-cert" in helixkv.error(*stats)
    assert "--tls-client-cert" in helixkv.error(*stats, *identity("rogue"))
    assert "go together" in helixkv.error(*stats, identity("client")[0])


def test_bad_files_are_named(helixkv: Binary, pki: Path) -> None:
    for flags, status, cause in [
        (serving(pki)[:1], 2, "both --tls-cert and --tls-key"),
        ([f"--tls-client-ca={pki}/ca.pem"], 2, "both --tls-cert and --tls-key"),
        ([*serving(pki), "--listen=0.0.0.0:0"], 2, "--allow-unauthenticated"),
        (serving(pki, certificate="absent"), 1, "absent: No such file"),
        (serving(pki, certificate="server.key"), 1, "server.key holds no certificate"),
        (serving(pki, certificate="expired.pem"), 1, "has expired"),
        (serving(pki, key="locked.key"), 1, "no passphrase"),
        (serving(pki, key="client.key"), 1, "client.key is not the key"),
        ([*serving(pki), f"--tls-client-ca={pki}/ca.key"], 1, "ca.key holds no certificate"),
    ]:
        assert cause in helixkv.error("serve", "--listen=127.0.0.1:0", *flags, status=status)


def test_nothing_private_goes_beyond_loopback_in_the_clear_unless_allowed(helixkv: Binary, pki: Path) -> None:
    """A run that is let through then fails on its budgets, so nothing ever listens or connects."""
    tenants = ["--tenants", write_tenants(helixkv, json.dumps({"tenants": [tenant("default")]}))]
    mutual, open_to_all = [*serving(pki), f"--tls-client-ca={pki}/ca.pem"], ["--allow-unauthenticated"]
    listen = ["--listen=0.0.0.0:0"]
    events = ["--events=ns", "--events-listen=0.0.0.0:0"]
    router = ["--events=ns", "--events-connect=127.router.invalid:5557"]

    def start(flags: list, status: int) -> str:
        return helixkv.run("serve", "--listen=127.0.0.1:0", "--dram=0", "--disk=0", *flags, status=status).stderr

    for flags in [
        listen + tenants,
        listen + tenants + open_to_all,
        events,
        router,
        events + tenants + serving(pki),
        router + tenants + open_to_all,
        events + mutual + open_to_all,
    ]:
        assert "in the clear" in (refusal := start(flags, 2)) and "--allow-plaintext" in refusal
        assert "every tier is off" in start([*flags, "--allow-plaintext"], 1)
    for flags in [
        listen + tenants + serving(pki),
        listen + mutual,
        listen + events + router + open_to_all,
        ["--events=ns", "--events-connect=localhost:5557", *tenants],
    ]:
        assert "every tier is off" in start(flags, 1)
    assert "--allow-unauthenticated" in start([*listen, "--allow-plaintext"], 2)


def test_a_client_that_forgets_tls_does_not_give_its_token_away(helixkv: Binary, pki: Path) -> None:
    server = serve_tenants(helixkv, [tenant("a")], *serving(pki))
    relay = Relay(int(server.address.rpartition(":")[2]))
    relay.marker = token_of("a").encode()
    helixkv.error("stats", "--server", relay.address, "--token", token_of("a"))
    with pytest.raises(hx.UnavailableError), hx.Client(relay.address, token=token_of("a")) as client:
        client.stats()
    relay.close()
    assert relay.relayed_bytes and not relay.flips
