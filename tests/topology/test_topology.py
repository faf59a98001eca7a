"""`helixkv topology`, through the real hwloc and the real NVML client, on described machines and on this one."""

import itertools
import os
import re
from pathlib import Path

import pytest
from topology import machines
from topology.machines import GIB, Machine, gb200_tray, nvswitch_board, pcie_box


@pytest.fixture
def describe(build_dir, tmp_path):
    return lambda machine: machine.write(tmp_path) | {"LD_LIBRARY_PATH": str(build_dir / "tests/topology")}


@pytest.fixture
def report(helixkv, describe):
    return lambda machine, *flags: helixkv.json("topology", *flags, env=describe(machine))


def column(rows, key):
    return [row[key] for row in rows]


def routes(found):
    return {tuple(row["gpus"]): (row["kind"], row["nvlinks"], row["gb_per_s"]) for row in found["routes"]}


def groups(found):
    """The GPUs of each set of ranks that exchange all-to-all."""
    places = found["placement"]
    tpa_ranks = set(column(places, "tpa_rank"))
    return sorted(sorted(place["gpu"] for place in places if place["tpa_rank"] == rank) for rank in tpa_ranks)


def test_nvswitch_board(report):
    found = report(nvswitch_board(), "--kvp=4", "--tpa=2")
    assert found["nvml_problem"] is None
    assert found["numa_nodes"] == [{"id": node, "memory_bytes": 1024 * GIB, "cpus": 4} for node in (0, 1)]
    assert found["gpus"][5] == {
        "name": "H100 SXM",
        "has_driver": True,
        "memory_bytes": 80 * GIB,
        "bus_id": "0000:68:00.0",
        "bridges": ["0000:60:00.0", "0000:61:00.0", "0000:62:00.0"],
        "numa_node": 1,
        "pcie_generation": 5,
        "pcie_lanes": 16,
        "pcie_gb_per_s": pytest.approx(63, abs=0.1),
        "c2c_gb_per_s": None,
        "nvlinks": 18,
        "switch_nvlinks": 18,
        "nvlink_gb_per_s": 25,
    }
    assert found["drives"][5] == {
        "name": "nvme5n1",
        "model": "Fast Flash",
        "size_bytes": 4096 * GIB,
        "bus_id": "0000:69:00.0",
        "bridges": ["0000:60:00.0", "0000:61:00.0", "0000:63:00.0"],
        "numa_node": 1,
        "pcie_gb_per_s": 15.75,
    }
    assert routes(found) == dict.fromkeys(itertools.combinations(range(8), 2), ("nvswitch", 18, 450))
    assert found["placement"] == [
        {"kvp_rank": rank // 2, "tpa_rank": rank % 2, "gpu": rank, "numa_node": rank // 4} for rank in range(8)
    ]


def test_a_gpu_with_links_down_is_passed_over(report):
    board = nvswitch_board()
    board.nvml[1]["links"] = board.nvml[1]["links"][:6]
    board.nvml[1]["fields"][machines.LINK_STATE] = [1] * 6 + [0] * 12
    found = report(board, "--kvp=7")
    assert routes(found)[0, 1] == ("nvswitch", 6, 150)
    assert groups(found) == [[0, 2, 3, 4, 5, 6, 7]]


def test_pcie_box(report):
    found = report(pcie_box())
    assert column(found["gpus"], "numa_node") == [0] * 4 + [1] * 4
    assert [(drive["name"], drive["bus_id"]) for drive in found["drives"]] == [("nvme", "0000:63:00.0")]
    pcie = pytest.approx(31.5, abs=0.1)
    assert [routes(found)[0, peer] for peer in (1, 2, 3, 4)] == [
        ("pcie-switch", 0, pcie),
        ("nvlink", 12, 300),
        ("same-node", 0, pcie),
        ("cross-node", 0, pcie),
    ]
    assert found["placement"] == []


@pytest.mark.parametrize(
    ("kvp", "tpa", "expected"),
    [
        (2, 1, [[0, 2]]),
        (1, 2, [[0], [2]]),
        (2, 2, [[0, 2], [1, 3]]),
        (2, 4, [[0, 2], [1, 3], [4, 6], [5, 7]]),
        (4, 2, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (4, 4, [[0, 0, 2, 2], [1, 1, 3, 3], [4, 4, 6, 6], [5, 5, 7, 7]]),
    ],
)
def test_groups_take_the_nvlink_pairs_and_stay_on_one_socket(report, kvp, tpa, expected):
    assert groups(report(pcie_box(), "--kvp", kvp, "--tpa", tpa)) == expected


def test_gb200_tray(report):
    found = report(gb200_tray(), "--kvp=4")
    cpus = {node["id"]: node["cpus"] for node in found["numa_nodes"]}
    assert list(cpus.items()) == [(0, 4), (1, 4), (2, 0), (10, 0), (18, 0), (26, 0)]
    assert column(found["gpus"], "bus_id") == ["0008:01:00.0", "0009:01:00.0", "0018:01:00.0", "0019:01:00.0"]
    assert column(found["gpus"], "c2c_gb_per_s") == [225] * 4
    assert set(routes(found).values()) == {("nvswitch", 18, 900)}
    assert column(found["placement"], "numa_node") == [0, 0, 1, 1]


def test_gpu_memory_is_never_the_nearest_node_even_if_it_is_numbered_first(report):
    tray = gb200_tray()
    tray.nodes[0] = {0: (185, "GPUMemory"), 2: 480}
    assert column(report(tray)["gpus"], "numa_node") == [2, 2, 1, 1]


def test_without_a_driver_the_pci_tree_still_guides_placement(report):
    box = pcie_box()
    box.nvml = None
    found = report(box, "--kvp=2", "--tpa=2")
    assert "Driver Not Loaded" in found["nvml_problem"]
    assert column(found["gpus"], "has_driver") == [False] * 8
    assert routes(found)[0, 1] == ("pcie-switch", 0, None)
    assert groups(found) == [[0, 1], [2, 3]]


def test_gpus_that_are_lost_or_outside_the_container_get_no_rank(report):
    box = pcie_box()
    box.nvml = box.nvml[:4]  # 5, 0, 7 and 2
    box.nvml[1]["lost"] = True
    found = report(box, "--kvp=2")
    assert [index for index, gpu in enumerate(found["gpus"]) if gpu["has_driver"]] == [2, 5, 7]
    assert groups(found) == [[5, 7]]


def test_a_virtual_machine_that_hides_where_its_gpus_are(report):
    """hwloc sees only the last GPU, and not which node it is near."""
    box = pcie_box()
    box.devices = [[], []]
    box.unplaced = [machines.root_port((0, 0x40), machines.gpu((0, 0x49)))]
    found = report(box, "--kvp=2")
    assert column(found["gpus"], "numa_node") == [None] * 8
    assert routes(found)[0, 1][0] == "unknown" and routes(found)[5, 7][0] == "nvlink"
    assert groups(found) == [[0, 2]] and column(found["placement"], "numa_node") == [None] * 2


def test_a_link_to_a_gpu_of_another_virtual_machine_is_no_switch(report):
    box = pcie_box()
    box.devices, box.nvml = [[], []], box.nvml[:2]
    assert routes(report(box))[0, 1][:2] == ("unknown", 0)


def test_with_one_node_everything_is_near_it(report):
    laptop = Machine([{0: 16}], [[]], [], [machines.root_port((0, 0), machines.nvme((0, 1), "nvme\xe9"))])
    found = report(laptop, "--kvp=2")
    assert (found["gpus"], found["placement"]) == ([], [])
    assert [(drive["name"], drive["numa_node"]) for drive in found["drives"]] == [("nvme??", 0)]


@pytest.mark.parametrize(
    ("machine", "lines"),
    [
        (nvswitch_board, ["0 to 1-7 nvswitch x18, 450 GB/s", "nvme0n1, Fast Flash, 4 TiB, near node 0"]),
        (pcie_box, ["0 to 2 nvlink x12, 300 GB/s", "0 to 4-7 cross-node, 32 GB/s", "1 1 0 2 0"]),
        (gb200_tray, ["C2C to the host, coherent, 225 GB/s", "PCIe 0008:00:00.0 > 0008:01:00.0, 2.0 GB/s"]),
    ],
)
def test_text(helixkv, describe, machine, lines):
    text = helixkv.run("topology", "--kvp=2", env=describe(machine())).stdout
    assert set(lines) <= {" ".join(line.split()) for line in text.splitlines()}, text


def test_this_machine(helixkv):
    found = helixkv.json("topology")
    assert sum(column(found["numa_nodes"], "cpus")) == os.cpu_count()
    assert all(Path("/sys/class/block", drive["name"]).exists() for drive in found["drives"] if drive["size_bytes"])
    assert re.search(r"^NUMA nodes\n.*^GPUs.*^Drives", helixkv.run("topology").stdout, re.DOTALL | re.MULTILINE)


def test_failures(helixkv, tmp_path):
    assert "1 to 64 ranks" in helixkv.error("topology", "--kvp=13", "--tpa=5", status=2)
    (tmp_path / "bad.xml").write_text('<?xml version="1.0"?>\n<topology version="2.0"></topology>')
    assert "HWLOC_" in helixkv.error("topology", env={"HWLOC_XMLFILE": "bad.xml"})
