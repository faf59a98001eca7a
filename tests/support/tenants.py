"""Tenants files for tests. A token's text says whose it is, and always has SECRET in it."""

import json
from pathlib import Path
from typing import Any

from support.binary import PATIENCE_S, Binary, Server
from support.grpc_client import Client, pb

SECRET = "s3cretS3cret"


def token_of(tenant: str, kind: str = "write") -> str:
    return f"{SECRET}-{tenant}-{kind}"


def tenant(name: str, **quotas: object) -> dict[str, Any]:
    """With a token of each of the rights, and one, "scoped", that writes only to the namespace ns."""
    tokens: list[dict] = [{"token": token_of(name, kind), "rights": kind} for kind in ["read", "write", "operator"]]
    tokens.append({"token": token_of(name, "scoped"), "rights": "write", "namespaces": ["ns"]})
    return {"name": name, "tokens": tokens, **{key.replace("_", "-"): value for key, value in quotas.items()}}


def write_tenants(helixkv: Binary, text: str) -> Path:
    path = helixkv.directory / "tenants.yaml"
    path.write_text(text)
    path.chmod(0o600)
    return path


def serve_tenants(helixkv: Binary, tenants: list[dict], *arguments: object, **options: Any) -> Server:
    return helixkv.serve("--tenants", write_tenants(helixkv, json.dumps({"tenants": tenants})), *arguments, **options)


def client_of(server: Server, name: str, kind: str = "write") -> Client:
    return Client(server.address, token=token_of(name, kind))


def put_named(client: Client, name: str, tokens: list[int], data: bytes, pin: str = "disk", **chain: str) -> None:
    first, *rest = client.put_requests(tokens, data, **chain)
    first.context.CopyFrom(pb.ContextOptions(name=name, pin=f"TIER_{pin.upper()}"))
    client.stub.Put(iter([first, *rest]), timeout=PATIENCE_S)
