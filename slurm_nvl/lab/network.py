"""Inside a production lab: a network for each node, and the faults that cut it.

The switches have a network namespace of their own, with a bridge for each rack and a router between
the bridges. Every packet passes that router, even one between rack-mates, so a cut is a rule there
that drops packets. The sender's own kernel sees no error, and nothing answers. All neighbour
entries are permanent, since a failed ARP request would report the cut, and since Linux has room for
only 1024 others.
"""

from __future__ import annotations

import json
import shlex
import subprocess
from collections.abc import Collection, Mapping, Sequence

from slurm_nvl.lab import host, layout
from slurm_nvl.model.errors import LabError

_RANGE = "198.18.0.0/15"  # reserved for tests of networks
CONTROLLER_ADDRESS = "198.18.0.1"
_ROUTER = "198.18.0.254"
_SWITCHES = layout.RUN_DIR / "switches"  # their namespace
_AT_SWITCHES = ("nsenter", f"--net={_SWITCHES}")
_NO_IPV6 = "net.ipv6.conf.default.disable_ipv6=1"  # whose link-local addresses would get round cuts
_ROUTING = (
    "net.ipv4.ip_forward=1",
    # A check of the way back would make a one-way cut a full one.
    *(f"net.ipv4.conf.{which}.rp_filter=0" for which in ("all", "default")),
    *(f"net.ipv4.conf.{which}.send_redirects=0" for which in ("all", "default")),
)

FROZEN = "frozen"  # a cut with rules of its own, so that a thaw leaves the others in place
_DROPPED = {
    "cut": ("from {}", "to {}"),
    "cut-controller": (f"from {{}} to {CONTROLLER_ADDRESS}", f"from {CONTROLLER_ADDRESS} to {{}}"),
    "cut-in": ("to {}",),
    "cut-out": ("from {}",),
    FROZEN: ("from {}", "to {}"),
}
CUTS = tuple(cut for cut in _DROPPED if cut != FROZEN)
_RULES = [(cut, packets) for cut, dropped in _DROPPED.items() for packets in dropped]


def _switches(spec: layout.Spec) -> dict[str, Sequence[str]]:
    """Return the machines behind each switch. The controller and the cpu nodes share the first."""
    racks = {rack.name: rack.nodes for rack in spec.inventory.racks[: spec.racks]}
    return {"core": [layout.CONTROLLER, *spec.cpu_nodes], **racks}


def addresses(spec: layout.Spec) -> dict[str, str]:
    """Return each machine's address: r02n05 has 198.18.2.5."""
    return {
        name: f"198.18.{subnet}.{number}"
        for subnet, names in enumerate(_switches(spec).values())
        for number, name in enumerate(names, 1)
    }


def _mac(address: str) -> str:
    return "02:00:" + ":".join(f"{int(part):02x}" for part in address.split("."))


def _run(*command: str, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise LabError(f"the lab's network failed: {done.stderr.strip()}")
    return done.stdout


def _configure_switches(lines: Sequence[str]) -> None:
    _run(*_AT_SWITCHES, "ip", "-batch", "-", stdin="".join(f"{line}\n" for line in lines))


def build(spec: layout.Spec) -> None:
    """Make the switches, and plug the controller in."""
    _SWITCHES.touch()
    # Each sysctl gets a /proc of its own, since a container's /proc/sys is read-only.
    _run("unshare", f"--net={_SWITCHES}", "--mount-proc", "sysctl", "-qew", _NO_IPV6, *_ROUTING)
    known, lines = addresses(spec), []
    for switch, names in _switches(spec).items():
        lines += [f"link add {switch} address {_mac(_ROUTER)} up type bridge mcast_snooping 0"]
        for address in (known[name] for name in names):
            lines += [f"route add {address} dev {switch}", _neighbour(address, switch)]
    _configure_switches(lines)
    _run("unshare", "--mount-proc", "sh", "-c", plugging_in(layout.CONTROLLER, spec))


def _neighbour(address: str, device: str) -> str:
    return f"neighbour add {address} lladdr {_mac(address)} dev {device} nud permanent"


def plugging_in(name: str, spec: layout.Spec) -> str:
    """Return the shell commands with which a machine joins its switch, on a port of its name."""
    address = addresses(spec)[name]
    switch = next(switch for switch, names in _switches(spec).items() if name in names)
    cable = f"link add name {name} master {switch} up type veth"
    cable += f" peer name eth0 address {_mac(address)} netns $$"
    settings = [
        "link set lo up",
        "link set eth0 up",
        f"address add {address} dev eth0",
        _neighbour(_ROUTER, "eth0"),
        f"route add {_RANGE} via {_ROUTER} dev eth0 onlink",
    ]
    return (
        f"sysctl -qew {_NO_IPV6} && {shlex.join(_AT_SWITCHES)} ip {cable} && "
        f"printf '%s\\n' {shlex.join(settings)} | ip -batch -"
    )


def unplug(node: str) -> None:
    """Remove the node's cable, if it has one. Sockets that outlive the node then reach no one."""
    subprocess.run([*_AT_SWITCHES, "ip", "link", "delete", "dev", node], capture_output=True)


def cut(nodes: Collection[str], how: str, spec: layout.Spec) -> None:
    """Drop these nodes' packets, in addition to any that are dropped already."""
    _set_rules(_rules(nodes, [how], spec), wanted=True)


def reconnect(nodes: Collection[str], spec: layout.Spec, cuts: Collection[str] = CUTS) -> None:
    _set_rules(_rules(nodes, cuts, spec), wanted=False)


def _rules(nodes: Collection[str], cuts: Collection[str], spec: layout.Spec) -> dict[int, str]:
    """Return the packets that these cuts drop, by a priority that no other rule has."""
    return {
        place * len(_RULES) + number: packets.format(address)
        for place, (name, address) in enumerate(addresses(spec).items())
        for number, (cut, packets) in enumerate(_RULES, 1)
        if name in nodes and cut in cuts
    }


def _set_rules(rules: Mapping[int, str], wanted: bool) -> None:
    verb = "add" if wanted else "delete"
    with host.locked(layout.RUN_DIR / "switches.lock"):
        listed = json.loads(_run(*_AT_SWITCHES, "ip", "-json", "rule"))
        present = {rule["priority"] for rule in listed}
        changed = [priority for priority in rules if (priority in present) != wanted]
        _configure_switches([f"rule {verb} priority {p} {rules[p]} blackhole" for p in changed])
