"""What ``nvidia-smi -q -x`` says of a node's GPUs, as signals."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree import ElementTree

from slurm_nvl.health.recovery_action import action_named
from slurm_nvl.model.racks import domain_of
from slurm_nvl.model.rules import DRAIN_AND_RESET, NO_ACTION, RESET, Signal

_NOT_GIVEN = {"", "n/a", "not supported", "[n/a]", "[not supported]"}
_NOT_READ = re.compile("unknown error|insufficient permissions|function not found", re.I)
_LOST = re.compile(
    r"GPU is lost|fallen off the bus|determine\s+the\s+device\s+handle.*Unknown\s+Error", re.I
)
_RACK_BOARD = re.compile(r"\bGB[23]00\b")
_JUDGED = ("ecc_errors", "remapped_rows", "gpu_recovery_action", "fabric")
_WELL = {
    "summary": "healthy",
    "bandwidth": "full",
    "route_recovery_in_progress": "false",
    "route_unhealthy": "false",
    "access_timeout_recovery": "false",
    "incorrect_configuration": "none",
    "partition_assigned": "true",
}
# Fields that say Yes or No: the signal for Yes, and what that means.
_FLAGS = {
    "remapped_rows/remapped_row_failure": ("memory-remap-failed", "failed to remap a row"),
    "remapped_rows/remapped_row_pending": ("memory-remap-pending", "has a row to remap"),
    "retired_pages/pending_retirement": ("memory-remap-pending", "has a page to retire"),
    "ecc_errors/aggregate/sram_threshold_exceeded": ("memory-worn", "has had many SRAM errors"),
    "ecc_errors/unrepairable_memory": ("memory-unrepairable", "has unrepairable memory"),
    "ecc_errors/channel_repair_pending": ("memory-repair-pending", "has a channel to repair"),
    "ecc_errors/tpc_repair_pending": ("memory-repair-pending", "has a TPC to repair"),
}


@dataclass
class Gpus:
    signals: list[Signal] = field(default_factory=list)
    domain: str | None = None
    in_rack: bool = False  # by their name, or as their driver reports a domain
    grace_blackwell: bool = False


def is_grace_blackwell(names: str) -> bool:
    return bool(_RACK_BOARD.search(names))


def read_gpus(text: str, expected: int | None, had_a_domain: bool = False) -> Gpus:
    """Parse the XML. `expected` is the GPU count; with None, no GPU or fabric is expected."""
    try:
        # From the root on, which leaves out the document type and any entities that it declares.
        body = text[text.index("<nvidia_smi_log") : text.rindex("</nvidia_smi_log>")]
        gpus = ElementTree.fromstring(f"{body}</nvidia_smi_log>").findall("gpu")
    except (ValueError, ElementTree.ParseError):
        return Gpus([_without_xml(text, expected)])
    is_known = any(is_grace_blackwell(gpu.findtext("product_name", "")) for gpu in gpus)
    in_rack = is_known or had_a_domain or any(map(_domain, gpus))
    found = Gpus(in_rack=in_rack and expected is not None, grace_blackwell=is_known)
    if _LOST.search(text.replace(body, "")):
        found.signals.append(Signal("gpu-lost", "a GPU is lost"))
    if len(gpus) < (expected or 0):
        found.signals.append(Signal("gpu-missing", f"{len(gpus)} of {expected} GPUs are present"))
    if "inforom is corrupted" in text.replace(body, "").lower():
        found.signals.append(Signal("gpu-inforom", "a GPU's InfoROM is corrupt"))
    domains = set()
    for index, gpu in enumerate(gpus):
        name = f"GPU {index}"
        values = "\n".join(each.text or "" for each in gpu.iter() if each.tag != "process_name")
        if _LOST.search(values):
            found.signals.append(Signal("gpu-lost", f"{name} is lost"))
            continue
        judged = (text for tag in _JUDGED for part in gpu.iter(tag) for text in part.itertext())
        if any(map(_NOT_READ.search, judged)) or gpu.find("ecc_errors") is None:
            found.signals.append(
                Signal("unreadable-gpus", f"some of the state of {name} is missing")
            )
        found.signals += [*_memory(gpu, name), *_recovery(gpu, name, values), *_heat(gpu, name)]
        domain = _domain(gpu)
        faults = list(_fabric(gpu, name, found.in_rack))
        if found.in_rack and not (domain or faults):
            faults = [Signal("fabric-absent", f"fabric has no domain for {name}")]
        found.signals += faults
        if domain:
            domains.add(domain)
    if len(domains) > 1:
        found.signals.append(Signal("fabric-split", "fabric has the GPUs in different domains"))
    found.domain = domains.pop() if len(domains) == 1 else None
    return found


def _domain(gpu: ElementTree.Element) -> str | None:
    return domain_of(_value(gpu, "fabric/clusterUuid"), _value(gpu, "fabric/cliqueId"))


def _without_xml(text: str, expected: int | None) -> Signal:
    if "<nvidia_smi_log" not in text and _LOST.search(text):
        return Signal("gpu-lost", "a GPU is lost")
    if expected and text.strip() == "No devices were found":
        return Signal("gpu-missing", f"0 of {expected} GPUs are present")
    start = " ".join(text[:200].split())[:80]
    return Signal("unreadable-gpus", f"nvidia-smi gave no whole XML: {start or 'nothing'}")


def _value_as_printed(gpu: ElementTree.Element, path: str) -> str:
    return " ".join(gpu.findtext(path, "").split())


def _value(gpu: ElementTree.Element, path: str) -> str:
    """Return a field's text, or "" if the board has no such thing or it could not be read."""
    text = _value_as_printed(gpu, path)
    unknown = text.lower() in _NOT_GIVEN or _NOT_READ.search(text) or "requires reset" in text
    return "" if unknown else text


def _memory(gpu: ElementTree.Element, name: str) -> Iterator[Signal]:
    """Yield memory faults. Counts are since the last reset, as lifetime ones include repairs."""
    tags = [each.tag for each in gpu.iterfind("ecc_errors/volatile/*") if "uncorrect" in each.tag]
    counts = [_value(gpu, f"ecc_errors/volatile/{tag}") or "0" for tag in tags]
    if not all(re.fullmatch("[0-9]{1,20}", count) for count in counts):
        yield Signal("unreadable-gpus", f"the memory error counts of {name} are not numbers")
    elif total := sum(map(int, counts)):
        yield Signal("memory-uncorrectable", f"{name} has {total} uncorrectable memory errors")
    if re.match("[1-9]", _value(gpu, "remapped_rows/*/row_remapper_histogram_none")):
        yield Signal("memory-worn", f"{name} has a memory bank with no spare row")
    for path, (signal, what) in _FLAGS.items():
        if (answer := _value(gpu, path).lower()) == "yes":
            yield Signal(signal, f"{name} {what}")
        elif answer not in ("", "no"):
            yield Signal("unreadable-gpus", f"{name} gives {answer[:40]!r} for {path}")


def _recovery(gpu: ElementTree.Element, name: str, values: str) -> Iterator[Signal]:
    """Yield the recovery action that the GPU asks for. Older drivers have two flags instead."""
    words = _value(gpu, "gpu_recovery_action") or "None"
    action = action_named(words)
    reset = _value(gpu, "gpu_reset_status/reset_required").lower() == "yes"
    drain = _value(gpu, "gpu_reset_status/drain_and_reset_recommended").lower() == "yes"
    if action is not RESET and (reset or "requires reset" in values):
        action, words = RESET, "Reset"
    elif action is NO_ACTION and drain:
        action, words = DRAIN_AND_RESET, "Drain and Reset"
    if action is not NO_ACTION:
        signal = action.in_xml if action else "gpu-recovery-unknown"
        yield Signal(signal, f"{name} asks for: {words[:40]}")


def _heat(gpu: ElementTree.Element, name: str) -> Iterator[Signal]:
    """Yield a signal for a thermal "event" reason, or "throttle" reason in earlier drivers."""
    reasons = (each for each in gpu.iterfind("*/*") if each.tag.endswith("_thermal_slowdown"))
    if any((each.text or "").strip().lower() == "active" for each in reasons):
        yield Signal("gpu-hot", f"{name} is slowed down by heat")


def _fabric(gpu: ElementTree.Element, name: str, expected: bool) -> Iterator[Signal]:
    state, status = _value(gpu, "fabric/state"), _value(gpu, "fabric/status")
    if "unknown error" in _value_as_printed(gpu, "fabric/status").lower():
        status = "Unknown Error"  # the status is itself one of NVML's error codes
    if state.lower() == "completed" and status.lower() not in ("", "success"):
        yield Signal("fabric-error", f"fabric status of {name} is {status[:40]}")
    elif state.lower() not in ("", "completed") and (expected or state.lower() == "in progress"):
        yield Signal("fabric-not-ready", f"fabric state of {name} is {state[:40]}")
    values = {tag: _value(gpu, f"fabric/health/{tag}") for tag in _WELL}
    if ill := [
        f"{tag} {said}" for tag, said in values.items() if said.lower() not in ("", _WELL[tag])
    ]:
        yield Signal("fabric-unhealthy", f"fabric health of {name}: {', '.join(ill)[:100]}")
