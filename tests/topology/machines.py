"""Described machines: XML for hwloc, and answers for the stand-in NVML. They are modelled, not dumped from hardware."""

import json
from dataclasses import dataclass
from xml.etree.ElementTree import Element, tostring

GIB = 1 << 30
CPUS_A_PACKAGE = 4
IDLE_GB_PER_S = 4  # a GPU's link slows down when it has no work
# NVML's numbers, apart from the product's copy of them.
GPU, SWITCH = 0, 2
ASLEEP = 2
COMMON_SPEED, LINK_SPEED, LINK_STATE, C2C_LINKS, C2C_STATE, C2C_SPEED = 90, 164, 165, 170, 171, 172


def element(kind, children=(), info=None, **attributes):
    made = Element("object", type=kind, **{name: str(value) for name, value in attributes.items()})
    made.extend(Element("info", name=name, value=str(value)) for name, value in (info or {}).items())
    made.extend(children)
    return made


def bus_id(domain, bus):
    return f"{domain:04x}:{bus:02x}:00.0"


def pci(address, kind, vendor, gb_per_s=0):
    return {
        "pci_busid": bus_id(*address),
        "pci_type": f"{kind} [{vendor}:0001] [0000:0000] 00",
        "pci_link_speed": gb_per_s,
    }


def device(address, kind, vendor="10de", gb_per_s=IDLE_GB_PER_S, children=()):
    return element("PCIDev", children, **pci(address, kind, vendor, gb_per_s))


def gpu(address):
    return device(address, "0302")


def nvme(address, name=None):
    """Without a name it is a multipath drive, of which hwloc sees only the controller."""
    disk = element("OSDev", info={"Size": 4 * GIB, "Model": "Fast Flash  "}, name=name, osdev_type=0)
    return device(address, "0108", "144d", 15.75, [disk] if name else [])


def bridge(address, *children):
    domain, bus = address
    below = f"{domain:04x}:[{bus + 1:02x}-{bus + 1:02x}]"
    return element("Bridge", children, bridge_type="1-1", depth=1, bridge_pci=below, **pci(address, "0604", "1000"))


def root_port(address, *children):
    domain, bus = address
    buses = f"{domain:04x}:[{bus:02x}-{bus + 15:02x}]"
    return element("Bridge", [bridge(address, *children)], bridge_type="0-1", depth=0, bridge_pci=buses)


def pcie_switch(bus, *devices):
    """A root port at `bus`, the switch's upstream port, and a downstream port for each device."""
    ports = (bridge((0, bus + 2 + index), below) for index, below in enumerate(devices))
    return root_port((0, bus), bridge((0, bus + 1), *ports))


def sets(cpus, nodes, *prefixes):
    masks = {"cpuset": hex(sum(1 << cpu for cpu in cpus)), "nodeset": hex(sum(1 << node for node in nodes))}
    return {prefix + name: mask for name, mask in masks.items() for prefix in ("", "complete_", *prefixes)}


def package(index, nodes, devices):
    """`nodes` maps an id to its GiB, or to its GiB and subtype."""
    cpus = range(index * CPUS_A_PACKAGE, (index + 1) * CPUS_A_PACKAGE)
    children = []
    for node, memory in sorted(nodes.items()):
        gib, marks = (memory[0], {"subtype": memory[1]}) if isinstance(memory, tuple) else (memory, {})
        children.append(element("NUMANode", os_index=node, local_memory=gib * GIB, **sets(cpus, [node]), **marks))
    children += [element("PU", os_index=cpu, **sets([cpu], nodes)) for cpu in cpus]
    return element("Package", children + devices, os_index=index, **sets(cpus, nodes))


@dataclass
class Machine:
    nodes: list  # for each package
    devices: list  # for each package
    nvml: list | None  # None for a driver that does not start
    unplaced: tuple = ()  # devices of which the firmware does not say where they are

    def write(self, directory):
        """Returns the variables that make a process see this machine."""
        packages = [package(index, *parts) for index, parts in enumerate(zip(self.nodes, self.devices, strict=True))]
        cpus, nodes = range(len(packages) * CPUS_A_PACKAGE), [node for nodes in self.nodes for node in nodes]
        top = Element("topology", version="2.0")
        top.append(element("Machine", [*packages, *self.unplaced], os_index=0, **sets(cpus, nodes, "allowed_")))
        # hwloc's own parser wants the declaration on its own line, and no space before the end of a tag.
        text = '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(top, "unicode").replace(" />", "/>")
        (directory / "machine.xml").write_text(text)
        (directory / "nvml.json").write_text("" if self.nvml is None else json.dumps(self.nvml))
        return {"HWLOC_XMLFILE": str(directory / "machine.xml"), "STAND_IN_NVML": str(directory / "nvml.json")}


def answers(address, name, gib, generation, lanes, links, fields):
    return {
        "address": address,
        "name": name,
        "memory": gib * GIB,
        "generation": generation,
        "lanes": lanes,
        "links": links,
        "fields": fields,
    }


def nvswitch_board():
    """Eight GPUs, each behind a PCIe switch, with 18 links to four NVSwitches that are PCI devices too."""
    buses = range(0x10, 0x90, 0x10)
    trees = [pcie_switch(bus, gpu((0, bus + 8)), nvme((0, bus + 9), f"nvme{i}n1")) for i, bus in enumerate(buses)]
    switches = root_port((0, 0xA0), *(device((0, 0xA1 + i), "0680") for i in range(4)))
    links = [{"state": 1, "type": SWITCH, "remote": (0, 0xA1 + link % 4)} for link in range(18)]
    fields = {LINK_STATE: [1] * 18, LINK_SPEED: [25000] * 18}
    nvml = [answers((0, bus + 8), "H100 SXM", 80, 5, 16, links, dict(fields)) for bus in buses]
    return Machine([{0: 1024}, {1: 1024}], [trees[:4], [*trees[4:], switches]], nvml)


def pcie_box():
    """Eight GPUs, two to a PCIe switch. NVLink bridges join 0-2, 1-3, 4-6 and 5-7. The driver has only the old queries,
    and lists the GPUs out of bus order."""
    buses = [first + offset for first in range(0x10, 0x50, 0x10) for offset in (8, 9)]
    trees = [pcie_switch(bus - 8, gpu((0, bus)), gpu((0, bus + 1))) for bus in buses[::2]]
    nvml = []
    for index in (5, 0, 7, 2, 1, 6, 3, 4):
        links = [{"state": int(link < 12), "type": GPU, "remote": (0, buses[index ^ 2])} for link in range(14)]
        nvml.append(answers((0, buses[index]), "A100 PCIe", 80, 4, 16, links, {COMMON_SPEED: [25000]}))
    # Neither another maker's display nor NVIDIA's audio function is a GPU.
    others = root_port((0, 0x60), device((0, 0x61), "0300", "1a03"), device((0, 0x62), "0403"), nvme((0, 0x63)))
    return Machine([{0: 256}, {1: 256}], [trees[:2], [*trees[2:], others]], nvml)


def gb200_tray():
    """Two Grace CPUs with two GPUs each. GPU memory is NUMA nodes, beside empty ones; hwloc has marked those of the
    first package only. The NVSwitches are in other trays, so that a link's far end has no address."""
    addresses = [(domain, 1) for domain in (0x8, 0x9, 0x18, 0x19)]
    trees = [root_port((domain, 0), gpu((domain, bus))) for domain, bus in addresses]
    fields = {
        LINK_STATE: [1] * 12 + [ASLEEP] * 6,
        LINK_SPEED: [50000] * 18,
        C2C_LINKS: [6],
        C2C_STATE: [1] * 5 + [0],
        C2C_SPEED: [45000] * 6,
    }
    nvml = [answers(address, "GB200", 185, 4, 1, [], fields) for address in addresses]
    nodes = [{0: 480, 2: (185, "GPUMemory"), 3: 0, 10: (185, "GPUMemory")}, {1: 480, 18: 185, 19: 0, 26: 185}]
    return Machine(nodes, [trees[:2], trees[2:]], nvml)
