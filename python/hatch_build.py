"""Compiles the gRPC schema into the package, so that the repository holds it once and users need no protoc."""

import os
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent


def compile_schema() -> None:
    protos, schema = HERE.parent / "proto", HERE / "helixkv/_schema.binpb"
    if schema.exists() and not protos.exists():  # a source archive
        return
    draft = schema.with_suffix(f".{os.getpid()}")
    if protoc.main(["protoc", f"-I{protos}", f"--descriptor_set_out={draft}", "helixkv/v1/store.proto"]):
        raise RuntimeError(f"cannot compile the schema in {protos}; install from a whole checkout")
    draft.replace(schema)


class SchemaHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compile_schema()
