"""helixkv plan capacity, against sums done by hand, published hit rates and a live server."""

import html.parser
import itertools
import json
import math

import pytest

from plan import traces

# 2 layers x 2 planes x 16 values x 2 bytes make 128 bytes a token.
MODEL = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2, "hidden_size": 16}
MODEL |= {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 32, "vocab_size": 100}
BLOCK = 512 * 128
HARDWARE = {"preset": "h100", "gpus-per-node": 1, "nvme-size": "1GB", "nvme-dwpd": 1000}
# Two contexts of four blocks take turns, a second apart.
TURNS = traces.of_contexts([[1, 2, 3, 4], [5, 6, 7, 8]] * 5)
approx = pytest.approx


class Planner:
    def __init__(self, helixkv):
        self.helixkv = helixkv
        self.directory = helixkv.directory
        self.model()
        self.hardware()
        self.trace(TURNS)

    def model(self, **changes):
        (self.directory / "model.json").write_text(json.dumps(MODEL | changes))

    def hardware(self, **changes):
        figures = HARDWARE | {key.replace("_", "-"): value for key, value in changes.items()}
        (self.directory / "node.yaml").write_text("".join(f"{key}: {value}\n" for key, value in figures.items()))

    def trace(self, requests, times_ms=None):
        traces.write(self.directory / "trace.jsonl", requests, times_ms or itertools.count(0, 1000))

    def command(self, **flags):
        """HBM and DRAM are off unless they are given. None leaves an option out."""
        flags = {"trace": "trace.jsonl", "model": "model.json", "hardware": "node.yaml"} | flags
        flags = {"device_mem": 0, "dram": 0, "log_level": "error"} | flags
        return ["plan", "capacity", *(f"--{name}={value}" for name, value in flags.items() if value is not None)]

    def __call__(self, **flags):
        return self.helixkv.json(*self.command(**flags))

    def error(self, status=1, **flags):
        return self.helixkv.error(*self.command(**flags), status=status)


@pytest.fixture
def plan(helixkv):
    return Planner(helixkv)


def warnings(answer):
    return {warning["kind"] for warning in answer["warnings"]}


def hit_rates(answer, tiers=("device", "dram", "disk", "pool")):
    return [answer["tiers"][tier]["hit_rate"] for tier in tiers]


def test_a_block_comes_from_the_fastest_tier_that_has_it_and_sizes_do_not_add_up(plan):
    plan.trace(traces.of_contexts([list(range(10))] * 5))
    answer = plan(device_mem=2 * BLOCK, dram=5 * BLOCK, disk="1GB")
    assert answer["predicted"] is True
    assert hit_rates(answer) == approx([8 / 50, 12 / 50, 20 / 50, 0])
    assert answer["tiers"]["dram"]["alone"] == approx({"learned": 0.4, "lru": 0.4, "optimum": 0.4})
    assert plan(device_mem=5 * BLOCK, dram=5 * BLOCK, disk=0)["hit_rate"] == approx(0.4)
    sweep = {row["size_bytes"] // BLOCK: row for row in answer["sweeps"]["dram"]}
    assert list(sweep) == [1, 2, 4, 5, 8, 16]
    assert [row["hit_rate"] for row in sweep.values()] == approx([0, 0, 8 / 50, 12 / 50, 24 / 50, 32 / 50])
    assert {row["total_hit_rate"] for row in sweep.values()} == {0.8}


@pytest.mark.long_only
@pytest.mark.plain_only
@pytest.mark.parametrize(
    ("name", "lru", "optimum"),
    [
        ("synthetic", [0.0868, 0.1986], [0.2819, 0.4550]),
        ("conversation", [0.0459, 0.0686], [0.1944, 0.3001]),
        ("coding-agents", [0.1039, 0.4391], [0.3952, 0.7013]),
    ],
)
def test_the_real_traces(helixkv, plan, name, lru, optimum):
    """The expected figures are from a separate simulator."""
    plan.trace(traces.real(name))
    answer = plan(device_mem=1000 * BLOCK, dram=3000 * BLOCK, disk=0, hit_rate="25%")
    alone = [answer["tiers"][tier]["alone"] for tier in ("device", "dram")]
    assert [round(rates["lru"], 4) for rates in alone] == lru
    assert [round(rates["optimum"], 4) for rates in alone] == optimum

    def replayed(blocks, policy):
        return helixkv.json("replay", "trace.jsonl", "--capacity-blocks", blocks, "--policy", policy)["hit_rate"]

    assert alone[1]["learned"] == approx(replayed(3000, "learned"))
    for policy in ("learned", "lru"):
        blocks = answer["smallest_bytes"]["dram"][policy] // BLOCK
        assert replayed(blocks, policy) >= 0.25 > replayed(int(0.95 * blocks), policy)


@pytest.mark.plain_only
@pytest.mark.parametrize(
    ("name", "first", "blocks"),
    [
        ("synthetic", 3400, {"device-mem": 0, "dram": 250, "disk": 1500}),
        pytest.param("synthetic", 3400, {"device-mem": 400, "dram": 0, "disk": 0}, marks=pytest.mark.long_only),
        pytest.param("conversation", 6000, {"device-mem": 0, "dram": 400, "disk": 1800}, marks=pytest.mark.long_only),
        pytest.param("coding-agents", 2000, {"device-mem": 0, "dram": 300, "disk": 0}, marks=pytest.mark.long_only),
    ],
)
def test_each_tier_hits_as_on_a_live_server(helixkv, plan, name, first, blocks):
    """While a disk lags, DRAM evicts more as LRU does. So the cases with a disk are ones where the two are close."""
    plan.trace([(min(tokens, 12 * 512), ids[:12]) for tokens, ids in traces.real(name)[first : first + 600]])
    plan.model(head_dim=8)
    sizes = {flag: count * BLOCK // 2 for flag, count in blocks.items()}
    answer = plan(device_mem=sizes["device-mem"], dram=sizes["dram"], disk=sizes["disk"], block_tokens=512)
    server = helixkv.serve(
        "--device", "cpu", "--device-mem", sizes["device-mem"], dram=sizes["dram"], disk=sizes["disk"]
    )
    live = helixkv.json("replay", "trace.jsonl", "--server", server.address, "--block-size", BLOCK // 2)
    tiers = list(live["tiers"])
    print(f"predicted {hit_rates(answer, tiers)}, measured {hit_rates(live, tiers)}")
    assert hit_rates(answer, tiers) == approx(hit_rates(live, tiers), abs=0.01)
    assert answer["hit_rate"] == approx(live["hit_rate"], abs=0.01)
    for policy in ("learned", "lru"):
        offline = helixkv.json("replay", "trace.jsonl", "--capacity-blocks", blocks["dram"], "--policy", policy)
        assert answer["tiers"]["dram"]["alone"][policy] == approx(offline["hit_rate"])
    # Every tier matters, and evicts.
    assert [rate > 0.03 for rate in hit_rates(live, tiers)] == [count > 0 for count in blocks.values()]
    assert live["hit_rate"] < answer["unbounded_hit_rate"] - 0.02


@pytest.mark.long_only
@pytest.mark.plain_only
@pytest.mark.parametrize(("disk_blocks", "most_error"), [(1000, 0.01), (500, 0.04)])
def test_a_live_pool_of_three(helixkv, plan, pool, disk_blocks, most_error):
    """The smaller pool is known to hit more than is predicted."""
    plan.trace([(min(tokens, 12 * 512), ids[:12]) for tokens, ids in traces.real("synthetic")[3400:]][:600])
    plan.model(head_dim=8)
    disk = disk_blocks * BLOCK // 2
    answer = plan(nodes=3, replicas=2, pool=3 * disk, block_tokens=512)
    nodes = pool.start(3, dram="4MiB", disk=str(disk))
    live = helixkv.json("replay", "trace.jsonl", "--server", nodes[0].address, "--block-size", BLOCK // 2)
    print(f"predicted {answer['hit_rate']}, measured {live['hit_rate']}")
    assert answer["hit_rate"] == approx(live["hit_rate"], abs=most_error)


@pytest.mark.long_only
@pytest.mark.plain_only
@pytest.mark.parametrize("name", ["conversation", "synthetic", "coding-agents"])
def test_how_far_four_nodes_fall_below_one_cache_of_their_sum(helixkv, tmp_path, name):
    """A request goes to the node that has over a quarter of it, or else to the next in turn."""
    requests, turns = traces.real(name), itertools.cycle(range(4))
    owners, parts = {}, [[], [], [], []]
    for tokens, ids in requests:
        known = sum(block in owners for block in ids)
        node = owners[ids[known - 1]] if known > max(1, len(ids) / 4) else next(turns)
        owners |= dict.fromkeys(ids, node)
        parts[node].append((tokens, ids))

    def hit_rate(part, blocks):
        answer = helixkv.json("replay", traces.write(tmp_path / "part.jsonl", part), "--capacity-blocks", blocks)
        return answer["hit_tokens"] / sum(tokens for tokens, _ in requests)

    for blocks, most in [(1000, 0.06), (3000, 0.03), (10000, 0.005)]:
        loss = hit_rate(requests, 4 * blocks) - sum(hit_rate(part, blocks) for part in parts)
        print(f"{blocks} blocks a node: {loss:.3f}")
        assert abs(loss) < most


@pytest.mark.plain_only
def test_the_smallest_sizes(plan):
    # LRU hits nothing until it can keep one context and the start of the other; the optimum always keeps one.
    answer = plan(hit_rate=0.4, nodes=2, replicas=2)
    smallest = answer["smallest_bytes"]
    assert (smallest["dram"]["lru"], smallest["dram"]["optimum"]) == (6 * BLOCK / 2, 4 * BLOCK / 2)
    assert 1 < smallest["disk"]["lru"] / smallest["dram"]["lru"] < 1.2
    assert smallest["pool"]["lru"] == approx(2 * 2 * smallest["disk"]["lru"], abs=4)
    answer = plan(hit_rate=0.9)
    assert set(answer["smallest_bytes"]["disk"].values()) == {None} and "target_missed" in warnings(answer)
    assert answer["hit_rate"] == answer["unbounded_hit_rate"] == 0.8


@pytest.mark.plain_only
def test_bandwidth_has_a_mean_and_a_busiest_minute(plan):
    # One context is written, read once a minute for five minutes, and then four times in one minute.
    times_s = [0, 60, 120, 180, 240, 300, 500, 510, 520, 540]
    plan.trace(traces.of_contexts([[1, 2, 3]] * 10), [1.7e12 + 1000 * second for second in times_s])
    plan.hardware(host_link="1MB/s")
    answer = plan(dram="1GB")
    dram = answer["tiers"]["dram"]
    assert answer["site"]["trace_s"] == 600
    assert dram["read_bytes_per_s"] == approx({"mean": 27 * BLOCK / 600, "peak": 12 * BLOCK / 60})
    assert dram["written_bytes_per_s"] == approx({"mean": 3 * BLOCK / 600, "peak": 3 * BLOCK / 60})
    assert dram["busy"] == approx(12 * BLOCK / 60 / 1e6)
    assert (answer["drives"]["per_node"], answer["drives"]["binding"]) == (0, None)


@pytest.mark.parametrize(
    ("figures", "binding", "count"),
    [
        ({"nvme_size": "110kB", "nvme_dwpd": 1e6}, "capacity", 6),
        ({"nvme_read": "100kB/s", "nvme_write": "20kB/s"}, "bandwidth", 5),
        ({"nvme_dwpd": 0.5}, "endurance", 10),
    ],
)
@pytest.mark.plain_only
def test_what_binds_the_drives(plan, figures, binding, count):
    """In 10 s, 8 blocks are written and 32 read. So a day's writes are 4.53 GB, and 524 kB must be kept."""
    plan.hardware(**figures)
    answer = plan(hit_rate=0.8)
    drives, drive = answer["drives"], answer["site"]["drive"]
    assert (drives["binding"], drives["per_node"], answer["hit_rate"]) == (binding, count, 0.8)
    assert drives["written_bytes_per_day"] == approx(0.8 * BLOCK * 86400)
    assert drives["writes_per_day"] == approx(0.8 * BLOCK * 86400 / count / drive["size_bytes"])
    seconds = 3.2 * BLOCK / drive["read_bytes_per_s"] + 0.8 * BLOCK / drive["write_bytes_per_s"]
    assert drives["needed"]["bandwidth"] == approx(seconds)


@pytest.mark.plain_only
def test_it_counts_on_the_drives_that_endurance_adds(plan):
    """The target needs little room, but a tier that small writes far more than one that has all of those drives."""
    plan.hardware(nvme_size="300kB", nvme_dwpd=4000)
    assert plan(disk="300kB")["drives"]["per_node"] > 10
    answer = plan(hit_rate=0.01)
    assert (answer["drives"]["per_node"], answer["drives"]["binding"], answer["hit_rate"]) == (4, "endurance", 0.8)


@pytest.mark.plain_only
def test_nodes_rate_and_replicas(plan):
    one = plan(dram=6 * BLOCK, disk="1GB")
    many = plan(dram=6 * BLOCK * 3, request_rate=12, nodes=4, replicas=2)
    assert (many["site"]["trace_scale"], many["tiers"]["disk"]["size_bytes"]) == (12, 0)
    assert hit_rates(many, ["dram", "pool"]) == hit_rates(one, ["dram", "disk"])
    assert many["drives"]["written_bytes_per_day"] == approx(one["drives"]["written_bytes_per_day"] * 12 / 4 * 2)
    assert many["tiers"]["pool"]["read_bytes_per_s"]["mean"] == approx(
        3 * one["tiers"]["disk"]["read_bytes_per_s"]["mean"]
    )
    assert "replicas" in warnings(plan(replicas=3, nodes=2)) and "replicas" not in warnings(many)


@pytest.mark.plain_only
def test_under_random_routing_the_pool_has_what_other_nodes_computed(plan):
    plan.trace(traces.of_contexts([[number // 2] for number in range(600)]))
    answer = plan(nodes=4, routing="random", dram="1GB", pool="1GB")
    assert hit_rates(answer, ["dram", "pool"]) == approx([0.5 / 4, 0.5 * 3 / 4], abs=0.03)
    assert answer["hit_rate"] == 0.5
    assert answer["smallest_bytes"]["disk"]["optimum"] is None and answer["smallest_bytes"]["pool"]["optimum"] > 0


@pytest.mark.plain_only
def test_the_first_token_waits_for_the_slower_of_loading_and_computing(plan):
    def compute_ms(cached, tokens):
        weights = 2 * (4 * 16 * 16 + 3 * 16 * 32)
        pairs = sum(range(cached + 1, tokens + 1))
        return 1e3 * 2 * ((tokens - cached) * weights + pairs * 2 * 2 * 16 + 100 * 16) / (0.25 * 1e10)

    plan.trace([(2100, [1, 2, 3, 4])] * 10)
    plan.hardware(bf16="10GFLOPS", nvme_read="1MB/s", host_link="1GB/s")
    cold, warm = compute_ms(0, 2100), compute_ms(2048, 2100)
    in_dram, on_disk = plan(dram="1GB", prefill_efficiency="25%"), plan(disk="1GB", prefill_efficiency=0.25)
    assert in_dram["recompute"]["ttft_ms"] == approx({"mean": cold, "p50": cold, "p99": cold})
    hit = warm + 4 * BLOCK / 1e6 / 2  # and the first of two layers
    assert in_dram["prefill"]["ttft_ms"] == approx({"mean": (cold + 9 * hit) / 10, "p50": hit, "p99": cold})
    assert in_dram["prefill"]["busy_gpus"] == approx((cold + 9 * warm) / 10 / 1e3)
    assert on_disk["prefill"]["ttft_ms"]["p50"] == approx(4 * BLOCK / 1e3 + warm / 2)
    assert "slower_than_recompute" in warnings(on_disk) - warnings(in_dram)


@pytest.mark.plain_only
def test_cost_and_power(plan, tmp_path):
    prices = "years: 4\nkwh: 0.5\ndram-gb: 6\ndrive: 1000\ndrive-watts: 20\ngpu: 40000\n"
    (tmp_path / "prices.yaml").write_text(prices)
    answer = plan(nodes=2, dram="10GB", disk="3GB", prices="prices.yaml")
    assert answer["cost"]["cache"] == approx(
        {"count": None, "price": 6120, "watts": 120, "yearly": 6120 / 4 + 0.12 * 24 * 365.25 * 0.5}
    )
    spared = answer["recompute"]["busy_gpus"] - answer["prefill"]["busy_gpus"]
    assert answer["cost"]["spared_gpus"]["yearly"] == approx(spared * 10000) and spared > 0
    assert answer["cost"]["dram_gb"]["watts"] is None
    for text, words in [
        ("drive: 1,200\nyears: 5", "line 1: 'drive' must be one plain number"),
        ("drive: $12", "one plain number"),
        ("drives: 12", "unknown key 'drives'"),
        ("drive: 1\ndrive: 2", "set twice"),
        ("drive: 12", "years: 5"),
        ("", "no prices"),
    ]:
        (tmp_path / "prices.yaml").write_text(text)
        assert words in plan.error(prices="prices.yaml")


@pytest.mark.plain_only
def test_drive_speeds_from_a_benchmark(helixkv, plan, tmp_path):
    case = ("--path", "disk", "--block-size", "256KiB", "--total", "32MiB", "--data-dir", "a", "--data-dir", "b")
    output = helixkv.run("bench", "store", *case, "--json").stdout
    (tmp_path / "bench.json").write_text(output)
    disk = json.loads(output)["disk"]
    answer = plan(bench="bench.json", disk="1GB")
    seconds = 3.2 * BLOCK / disk["read_gb_per_s"] + 0.8 * BLOCK / disk["write_gb_per_s"]
    assert answer["drives"]["needed"]["bandwidth"] == approx(2 * seconds / 1e9)
    assert answer["drives"]["written_bytes_per_day"] == approx(0.8 * BLOCK * 86400 * disk["write_amplification"])
    for text, words in [
        ('{"disk": null}', "no figures of a disk"),
        ('{"disk": {"read_gb_per_s": 1, "write_gb_per_s": "2"}}', "disk.write_gb_per_s must be a number"),
        ("tier block context", "bench store --path disk --json"),
    ]:
        (tmp_path / "bench.json").write_text(text)
        assert words in plan.error(bench="bench.json")


@pytest.mark.plain_only
def test_a_trace_that_is_too_short(plan):
    assert warnings(plan(dram="1GB")) >= {"short_trace", "still_warming", "target_too_high", "never_turns_over"}
    plan.trace(traces.of_contexts([[number // 2] for number in range(1000)]))
    plan.hardware(bf16="1TFLOPS")  # so that so small a model is worth caching
    assert not warnings(plan(dram=4 * BLOCK))


def test_what_cannot_be_built(plan):
    plan.hardware(bf16="1GFLOPS", host_link="1kB/s", nvme_dwpd=0.1)
    assert {"too_few_gpus", "too_many_drives", "link_full", "beyond_hardware"} <= warnings(
        plan(dram="3TB", disk="1GB", request_rate=100)
    )
    # A million times the traffic fills the index of a small node, 4 million blocks, unless they are large.
    plan.hardware(dram="11GB")
    small, large = (plan(disk="9TB", request_rate=1e6, block_tokens=tokens) for tokens in (16, 1024))
    assert (small["hit_rate"], large["hit_rate"]) == (0, 0.8) and "index_full" in warnings(small)


@pytest.mark.parametrize(
    ("times_ms", "seconds", "warning"),
    [
        ([0, 1000, 2000, 3000, 4000, 0, 1000, 2000, 3000, 5000], 10, "backward_times"),
        ([0, 1000, 2000, 3000, 5000, 4000, 6000, 7000, 8000, 9000], 10, "backward_times"),
        ([0, *range(82000, 91000, 1000)], 100, "idle_gap"),
        ([7] * 10, None, "no_times"),
        ([*range(9), "12:00"], None, "no_times"),
    ],
    ids=["restart", "late", "gap", "still", "text"],
)
def test_odd_timestamps(plan, times_ms, seconds, warning):
    plan.trace(TURNS, times_ms)
    answer = plan()
    assert (answer["site"]["trace_s"], answer["hit_rate"]) == (seconds, 0.8) and warning in warnings(answer)
    if seconds is None:
        assert answer["drives"]["written_bytes_per_day"] is None
        assert plan(request_rate=1)["drives"]["written_bytes_per_day"] == approx(0.8 * BLOCK * 86400)


@pytest.mark.parametrize("requests", [[(0, [])], [(100, [])] * 3, [(512, [1])]], ids=["empty", "partial", "one"])
def test_a_trace_with_nothing_to_hit(helixkv, plan, requests):
    plan.trace(requests)
    assert plan(dram=None, device_mem=None)["drives"]["per_node"] == 0
    assert "nan" not in helixkv.run(*plan.command(disk="1GB")).stdout.replace("endurance", "")


@pytest.mark.plain_only
def test_the_model_must_fit(plan):
    shape = {"num_hidden_layers": 126, "hidden_size": 16384, "intermediate_size": 53248, "vocab_size": 128256}
    plan.model(**shape, num_attention_heads=128, num_key_value_heads=8)  # Llama 3.1 405B
    needed = math.ceil(2 * 405.85e9 / (0.9 * 80 * 2**30))
    assert f"needs {needed} GPUs" in plan.error(hardware="h100", nodes=1)
    assert "raise --gpus" in plan.error(hardware="h100", gpus=8)
    assert "raise --nodes" in plan.error(hardware="h100", gpus=16, nodes=1)
    site = plan(hardware="h100", nodes=1, precision="fp8")["site"]
    assert (site["model_gpus"], site["kv_bytes_per_token"]) == (8, 126 * 8 * 2 * (128 + 4))  # with a scale
    answer = plan(hardware="h100", device_mem=None, dram=None)
    site = answer["site"]
    assert (site["nodes"], site["model_gpus"], site["kv_bytes_per_token"]) == (2, 16, 516096)
    assert answer["tiers"]["device"]["size_bytes"] == approx(0.9 * 80 * 2**30 - 2 * 405.85e9 / 16, rel=1e-3)


def test_mistakes_in_the_command(plan):
    assert "needs --trace" in plan.error(2, trace=None)
    assert "--hit-rate: '30' is not a share" in plan.error(2, hit_rate=30)
    assert "--request-rate must be above 0" in plan.error(2, request_rate=0)
    assert "No such file" in plan.error(trace="missing.jsonl")
    assert "no/such" in plan.error(report="no/such/page.html")
    plan.hardware(nvme_dwpd=0, scale_out=0)
    assert "lacks: scale-out, nvme-dwpd;" in plan.error(nodes=2)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data + "\n"


def test_the_report_stands_alone_and_names_stay_plain_text(helixkv, plan, tmp_path):
    name = "<img src=x onerror=go()> &amp; é"
    plan.hardware(name=f"'{name}'", source="'<script>go()</script>'", hbm="80GiB")
    (tmp_path / "trace.jsonl").rename(tmp_path / "<u>\x1b.jsonl")
    text = helixkv.run(*plan.command(trace="<u>\x1b.jsonl", report="page.html")).stdout
    page = Page((tmp_path / "page.html").read_text())
    assert not {"img", "script", "u", "link"} & set(page.tags) and not {"src", "href", "onerror"} & page.attributes
    assert page.tags.count("svg") == 5 and "<script>go()</script>" in page.text
    for shown in (text, page.text):
        assert all(words in shown for words in (name, "<u>?.jsonl", "Predicted, not measured", "80%", "binds"))
