"""What ``nvidia-smi -q -x`` says of a node's GPUs, as signals."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree import ElementTree

from slurm_nvl.model.racks import domain_of
from slurm_nvl.model.rules import Signal

_NOT_GIVEN = {"", "n/a", "not supported", "[n/a]", "[not supported]"}
_NOT_READ = re.compile("unknown error|insufficient permissions|function not found", re.I)
_LOST = re.compile("GPU is lost|fallen off the bus", re.I)
_RACK_BOARD = re.compile(r"\bGB[23]00\b")
_JUDGED = ("ecc_errors", "remapped_rows", "gpu_recovery_action", "fabric")
_WELL = {
    "summary": "healthy",
    "bandwidth": "full",
    "route_recovery_in_progress": "false",
    "route_unhealthy": "false",
    "access_timeout_recovery": "false",
    "incorrect_configuration": "none",
}


@dataclass
class Gpus:
    signals: list[Signal] = field(default_factory=list)
    domain: str | None = None
    in_rack: bool = False  # boards that are built for a rack's fabric


def read_gpus(text: str, expected: int | None) -> Gpus:
    """`expected` is the number of GPUs. With None, neither GPUs nor a fabric are expected."""
    try:
        # From the root on, which leaves out the document type and any entities that it declares.
        body = text[text.index("<nvidia_smi_log") : text.rindex("</nvidia_smi_log>")]
        gpus = ElementTree.fromstring(f"{body}</nvidia_smi_log>").findall("gpu")
    except (ValueError, ElementTree.ParseError):
        return Gpus([_without_xml(text, expected)])
    in_rack = any(_RACK_BOARD.search(gpu.findtext("product_name", "")) for gpu in gpus)
    found = Gpus(in_rack=in_rack and expected is not None)
    if len(gpus) < (expected or 0):
        found.signals.append(Signal("gpu-missing", f"{len(gpus)} of {expected} GPUs are present"))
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
        found.signals += [*_memory(gpu, name), *_recovery(gpu, name, values)]
        domain = domain_of(_value(gpu, "fabric/clusterUuid"), _value(gpu, "fabric/cliqueId"))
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


def _without_xml(text: str, expected: int | None) -> Signal:
    if "<nvidia_smi_log" not in text and _LOST.search(text):
        return Signal("gpu-lost", "a GPU is lost")
    if expected and text.strip() == "No devices were found":
        return Signal("gpu-missing", f"0 of {expected} GPUs are present")
    start = " ".join(text[:200].split())[:80]
    return Signal("unreadable-gpus", f"nvidia-smi gave no whole XML: {start or 'nothing'}")


def _value(gpu: ElementTree.Element, path: str) -> str:
    """Empty if the board has no such thing, or it could not be read."""
    text = " ".join(gpu.findtext(path, "").split())
    unknown = text.lower() in _NOT_GIVEN or _NOT_READ.search(text) or "requires reset" in text
    return "" if unknown else text


def _memory(gpu: ElementTree.Element, name: str) -> Iterator[Signal]:
    """Counts since the last reset. The lifetime counts include errors that were repaired."""
    tags = [each.tag for each in gpu.iterfind("ecc_errors/volatile/*") if "uncorrect" in each.tag]
    counts = [_value(gpu, f"ecc_errors/volatile/{tag}") or "0" for tag in tags]
    if not all(re.fullmatch("[0-9]{1,20}", count) for count in counts):
        yield Signal("unreadable-gpus", f"the memory error counts of {name} are not numbers")
    elif total := sum(map(int, counts)):
        yield Signal("memory-uncorrectable", f"{name} has {total} uncorrectable memory errors")
    for path, signal, what in (
        ("remapped_rows/remapped_row_failure", "memory-remap-failed", "failed to remap a row"),
        ("remapped_rows/remapped_row_pending", "memory-remap-pending", "has a row to remap"),
        ("ecc_errors/aggregate/sram_threshold_exceeded", "memory-worn", "has had many SRAM errors"),
    ):
        if (answer := _value(gpu, path).lower()) == "yes":
            yield Signal(signal, f"{name} {what}")
        elif answer not in ("", "no"):
            yield Signal("unreadable-gpus", f"{name} gives {answer[:40]!r} for {path}")


def _recovery(gpu: ElementTree.Element, name: str, values: str) -> Iterator[Signal]:
    action = _value(gpu, "gpu_recovery_action")
    reset = _value(gpu, "gpu_reset_status/reset_required") == "Yes" or "requires reset" in values
    if action not in ("", "None") or reset:
        asked = action if action not in ("", "None") else "Reset"
        yield Signal("gpu-recovery-action", f"{name} asks for: {asked[:40]}")


def _fabric(gpu: ElementTree.Element, name: str, expected: bool) -> Iterator[Signal]:
    state, status = _value(gpu, "fabric/state"), _value(gpu, "fabric/status")
    if state == "Completed" and status not in ("", "Success"):
        yield Signal("fabric-error", f"fabric status of {name} is {status[:40]}")
    elif state not in ("", "Completed") and (expected or state == "In Progress"):
        yield Signal("fabric-not-ready", f"fabric state of {name} is {state[:40]}")
    values = {tag: _value(gpu, f"fabric/health/{tag}") for tag in _WELL}
    if ill := [
        f"{tag} {said}" for tag, said in values.items() if said.lower() not in ("", _WELL[tag])
    ]:
        yield Signal("fabric-unhealthy", f"fabric health of {name}: {', '.join(ill)[:100]}")
