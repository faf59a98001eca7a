"""The bucket as a cache below a lone server's tiers."""

import ctypes
import ctypes.util
import struct

import helixkv
import numpy as np
import openai
import pytest
import xxhash
from object_site import BLOCK_BYTES, chain_of, noise, read, values
from support.binary import wait_until


def test_a_new_server_reads_what_another_put_in_every_way(site):
    chain, data = chain_of(1, 150), values(1, 150)  # two packs, at this budget
    writer = site.start(budget="64MiB")
    writer.client.put(chain, data)
    writer.server.stop()  # which writes what is queued
    assert len(site.prefix.sizes("packs/")) == 2
    assert sum(site.prefix.sizes("packs/").values()) < 0.75 * len(data)

    reader = site.start(budget="64MiB", dram="1MiB")  # too small to take a copy
    match = reader.client.lookup(chain_of(1, 200))
    assert (match.tokens, match.object_tokens, match.dram_tokens) == (2400, 2400, 0)
    assert read(reader.client, chain_of(1, 200)) == data
    assert reader.stat("hit_blocks") == 150

    blocks = np.frombuffer(data, np.uint8).reshape(150, 4, 2, -1)
    part = helixkv.Part(first_block=100, blocks=40, first_layer=1, layers=2, first_head=1, heads=1)
    assert read(reader.client, chain, part=part) == blocks[100:140, 1:3, 1:].tobytes()
    shared = reader.client.empty(len(data))  # which the rows go to directly
    assert read(reader.client, chain, part=part, out=shared) == blocks[100:140, 1:3, 1:].tobytes()
    (reader.binary.directory / "tokens.json").write_text(str(list(chain.tokens)))
    asked = ["--server", reader.server.address, "--namespace=ns", "--tokens=tokens.json"]
    assert reader.binary.json("lookup", *asked)["cached_by_tier"]["object"] == 2400
    for flags in [[], ["--grpc-only"]]:
        reader.binary.run("get", *asked, "--by-layer", "--out=back.bin", *flags)
        assert (reader.binary.directory / "back.bin").read_bytes() == blocks.swapaxes(0, 1).tobytes()


def test_a_second_read_a_prefetch_and_a_longer_put_bring_blocks_back(site):
    writer = site.start()
    for number in range(3):
        writer.client.put(chain_of(number, 8), noise(number, 8))
    writer.server.stop()
    assert len(site.prefix.sizes("packs/")) < 3  # small puts share a pack

    client = site.start().client
    assert read(client, chain_of(0, 8)) == noise(0, 8)
    assert client.lookup(chain_of(0, 8)).object_tokens == 128
    assert read(client, chain_of(0, 8)) == noise(0, 8)
    assert client.prefetch(chain_of(1, 8)).object_tokens == 128
    wait_until(lambda: all(client.lookup(chain_of(number, 8)).dram_tokens == 128 for number in (0, 1)))
    client.put(chain_of(2, 11), noise(9, 3), part=helixkv.Part(first_block=8))
    assert client.lookup(chain_of(2, 11)).dram_tokens == 176
    assert read(client, chain_of(2, 11)) == noise(2, 8) + noise(9, 3)
    assert read(client, chain_of(1, 8)) == noise(1, 8)


def test_layer_groups_and_opaque_keys(site):
    groups = [
        helixkv.Group("window", layers=2, kv_heads=2, head_dim=24, dtype="fp8", block_tokens=4, window_tokens=21),
        helixkv.Group("full", layers=3, kv_heads=1, head_dim=64, dtype="bf16", block_tokens=8),
        helixkv.Group("state", layers=2, kv_heads=3, head_dim=333, dtype="fp32"),
    ]
    specs = {"ns": helixkv.Spec(groups=groups), "pages": helixkv.Spec(opaque_block_bytes=1001)}
    sizes = {tokens: helixkv.Layout(specs["ns"], tokens).size_bytes for tokens in (160, 320)}
    data = values(2, 8)
    pages = [b"page %d" % number for number in range(20)]

    def start():
        host = site.start(spec=specs["ns"])
        host.client.create_namespace("pages", specs["pages"])
        return host

    writer = start()
    writer.client.put(chain_of(1, 10), data[: sizes[160]])
    writer.client.create_context("doc", chain_of(2, 20), data[: sizes[320]], pin="object")
    writer.client.put(helixkv.Chain("pages", keys=pages), data[:20020])
    writer.server.stop()

    reader = start()
    client = reader.client
    assert client.lookup(chain_of(1, 9)).tokens == 0  # no resume point there
    assert client.lookup(chain_of(1, 15)).object_tokens == 160
    assert read(client, chain_of(1, 15)) == data[: sizes[160]]
    assert read(client, client.get_context("doc")[1]) == data[: sizes[320]]
    scattered = helixkv.Chain("pages", keys=[pages[7], pages[8], pages[2], b"missing", pages[3]])
    assert read(client, scattered) == data[7007:9009] + data[2002:3003]

    client.delete(chain_of(1, 10), first_block=5)
    client.delete(helixkv.Chain("pages", keys=[pages[8]]))
    client.delete_context("doc", purge=True)
    assert (client.lookup(chain_of(1, 15)).tokens, client.lookup(chain_of(1, 15)).full_tokens) == (0, 80)
    assert read(client, scattered) == data[7007:8008]
    assert reader.stat("blocks") == 10 + 19


@pytest.mark.plain_only
def test_two_servers_keep_one_budget_and_evict_what_is_oldest(site):
    hosts = [site.start(budget="64MiB", dram="16MiB") for _ in range(2)]
    hosts[0].client.create_context("kept", chain_of(99, 100), noise(99, 100), pin="object")
    data = noise(0, 250)
    for number in range(0, 10, 2):
        for offset, host in enumerate(hosts):
            host.client.put(chain_of(number + offset, 250), data)
        while any(host.stat("queued_blocks") for host in hosts):
            assert sum(site.prefix.sizes().values()) <= 64 << 20
    assert sum(host.stat("evicted_blocks") for host in hosts) > 0
    assert 40 << 20 < sum(site.prefix.sizes().values()) <= 64 << 20

    client = site.start(budget="64MiB").client
    assert client.lookup(chain_of(0, 250)).tokens == 0
    assert read(client, chain_of(9, 250)) == data
    assert read(client, client.get_context("kept")[1]) == noise(99, 100)
    with pytest.raises(helixkv.Error, match="--object-budget"):
        client.create_context("large", chain_of(50, 1500), bytes(1500 * BLOCK_BYTES), pin="object")


@pytest.mark.sanitized_with(fault=["header", "missing"])
@pytest.mark.parametrize("fault", ["row", "header", "short", "missing"])
def test_damage_is_a_miss_until_the_blocks_are_put_again(site, fault):
    chain, data = chain_of(1, 10), noise(1, 10)
    writer = site.start()
    writer.client.put(chain, data)
    writer.server.stop()
    [name] = site.prefix.sizes("packs/")
    pack = bytearray(site.prefix.read(name))
    pack[pack.index(data[6 * BLOCK_BYTES + 20000 :][:16]) if fault == "row" else 4 * 6 + 3] ^= fault != "short" and 64
    site.prefix.remove(name) if fault == "missing" else site.prefix.write(
        name, pack[: -9 if fault == "short" else None]
    )

    reader = site.start()
    intact = {"row": 6, "header": 6, "short": 9, "missing": 0}[fault]
    assert read(reader.client, chain) == data[: intact * BLOCK_BYTES]
    assert reader.client.lookup(chain).tokens == 16 * intact and reader.stat("corrupt_blocks")
    reader.client.put(chain, data)
    reader.server.stop()
    assert read(site.start().client, chain) == data


def test_a_bit_that_flips_on_the_wire_is_read_again(site):
    chain, data, relay = chain_of(1, 10), noise(1, 10), site.relay()
    writer = site.start()
    writer.client.put(chain, data)
    writer.server.stop()
    reader = site.start(relay=relay)
    relay.marker, relay.max_flips = data[100:108], 1
    assert read(reader.client, chain) == data
    assert reader.stat("corrupt_blocks") == 0


def test_a_silent_bucket_is_a_miss_and_gets_the_puts_when_it_is_back(site):
    writer, relay = site.start(), site.relay()
    writer.client.put(chain_of(1, 4), noise(1, 4))
    writer.server.stop()
    host = site.start(relay=relay, timeout=1)
    host.settle()
    relay.cut()
    assert read(host.client, chain_of(1, 4)) == b""
    wait_until(lambda: host.client.lookup(chain_of(1, 4)).tokens == 0 and host.stat("degraded"))
    host.client.put(chain_of(2, 4), noise(2, 4))
    assert read(host.client, chain_of(2, 4)) == noise(2, 4)
    with pytest.raises(helixkv.UnavailableError, match="object tier"):
        host.client.create_context("doc", chain_of(3, 4), noise(3, 4), pin="object")
    relay.mend()
    wait_until(lambda: read(host.client, chain_of(1, 4)) == noise(1, 4))
    wait_until(lambda: host.client.put(chain_of(2, 4), noise(2, 4)) and host.stat("blocks") == 8)


def decode(stored, size):
    zstd = ctypes.CDLL(ctypes.util.find_library("zstd"))
    width, planes, at = stored[0], [], 1
    for _ in range(width):
        [length] = struct.unpack_from("<I", stored, at)
        plane, at = stored[at + 4 : at + 4 + length], at + 4 + length
        if length != size // width:
            room = ctypes.create_string_buffer(size // width)
            assert zstd.ZSTD_decompress(room, ctypes.c_size_t(len(room)), plane, ctypes.c_size_t(length)) == len(room)
            plane = room.raw
        planes.append(np.frombuffer(plane, np.uint8))
    return np.stack(planes, 1).tobytes()


def test_the_objects_are_as_the_manual_says(site):
    data, host = values(3, 5), site.start()
    host.client.put(chain_of(1, 5), data)
    host.server.stop()
    assert site.prefix.read("FORMAT") == b"helixkv-bucket 1\n"
    previous, records = 0, []
    for number, name in enumerate(site.prefix.sizes("log/"), 1):
        entry, at = site.prefix.read(name), 56
        magic, _, sequence, checkpoint, before = struct.unpack_from("<8s4Q", entry)
        assert (name, magic, sequence, checkpoint, before) == (f"log/{number:020}", b"HXKVLOG1", number, 1, previous)
        previous = xxhash.xxh3_64_intdigest(entry[:-8])
        assert entry[-8:] == struct.pack("<Q", previous)
        while at < len(entry) - 8:
            kind, size = struct.unpack_from("<II", entry, at)
            records.append((kind, entry[at + 8 : at + 8 + size]))
            at += 8 + -(-size // 8) * 8
    [(reserve, reserved), (commit, committed)] = records
    pack_id, size, filled = struct.unpack_from("<3Q", committed)
    slots, layers, row_bytes = struct.unpack_from("<3I", reserved, 104)
    pack = site.prefix.read(f"packs/{pack_id:016x}")
    assert (reserve, commit, size, filled, slots, layers) == (1, 2, len(pack), 31, 5, 4)
    ends = [4 * slots * layers, *struct.unpack_from(f"<{slots * layers}I", pack)]
    for row in range(slots * layers):
        (layer, slot), stored = divmod(row, slots), pack[ends[row] : ends[row + 1]]
        seed = xxhash.xxh3_64_intdigest(reserved[120 + 32 * slot :][:32], layer)
        assert stored[:8] == struct.pack("<Q", xxhash.xxh3_64_intdigest(stored[8:], seed))
        assert decode(stored[8:], row_bytes) == data[slot * BLOCK_BYTES + layer * row_bytes :][:row_bytes]


@pytest.mark.plain_only
def test_the_engine_reuses_a_prompt_and_a_context_from_the_bucket(site, tiny_models):
    def ask(host, **extra):
        with openai.OpenAI(base_url=f"http://{host.server.ready['http']}/v1", api_key="none") as api:
            if extra:
                return api.post("/contexts", cast_to=object, body={"prompt": list(range(5, 70))} | extra)
            model = api.models.list().data[0].id
            return api.completions.create(model=model, prompt=list(range(3, 103)), max_tokens=4, temperature=0)

    flags = ["--model", tiny_models["llama3"], "--http=127.0.0.1:0", "--device=cpu"]
    first = site.start(*flags, spec=None)
    cold = ask(first)
    assert ask(first, name="doc", pin="object")["pin"] == "object"
    first.server.stop()
    second = site.start(*flags, spec=None)
    warm = ask(second)
    assert (cold.usage.prompt_tokens_details.cached_tokens, warm.usage.prompt_tokens_details.cached_tokens) == (0, 96)
    assert warm.choices[0].text == cold.choices[0].text
    assert ask(second, name="again", pin="object")["cached_tokens"] == 64
