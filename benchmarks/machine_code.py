"""Follows one warp through a compiled kernel's machine code, by the assembler's own stall and wait bits."""

import collections
import functools
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import triton

LATENCY = {
    "LDG": 260,
    "LDGSTS": 260,
    "LDS": 30,
    "LDSM": 33,
    "SHFL": 26,
    "MUFU": 20,
    "LDL": 35,
    "LDC": 30,
    "S2R": 30,
    "S2UR": 30,
}
OTHER_LATENCY, READ_LATENCY, BARRIER, TENSOR_CORE_WAIT = 18, 10, 25, 80
THROUGH_L1 = {"LDG", "STG", "LDS", "STS", "LDSM", "STSM", "SHFL", "LDL", "STL", "LDGSTS"}
BOOKKEEPING = {
    "IADD3",
    "LOP3",
    "ISETP",
    "SEL",
    "FSEL",
    "FSETP",
    "LEA",
    "SHF",
    "MOV",
    "CS2R",
    "PLOP3",
    "PRMT",
    "IMAD",
    "VIADD",
    "P2R",
}


class Place(NamedTuple):
    file: str
    line: int


@dataclass
class Instruction:
    name: str
    operands: str
    is_conditional: bool
    place: Place
    own_line: int  # the latest in the kernel's own file
    target: int | None = None  # of a branch
    stall: int = 0
    writes: int = 7  # the scoreboard that its result sets; 7 is none
    reads: int = 7
    waits: int = 0


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int


@functools.cache
def resources(cubin: str) -> Resources:
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    return Resources(int(usage["REG"]), int(usage["STACK"]))


@functools.cache
def disassembled(cubin: str, own_file: str) -> list[Instruction]:
    command = [triton.knobs.nvidia.nvdisasm.path, "-g", "-hex", "-c", cubin]
    code: list[Instruction] = []
    labels, place, own_line = {}, Place("", 0), 0
    for line in subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).splitlines():
        if found := re.match(r'\s*//## File "(.*?)", line (\d+)', line):
            place = Place(own_file if found[1].endswith(own_file) else found[1], int(found[2]))
            own_line = place.line if place.file == own_file else own_line
        elif found := re.match(r"(\.L_x_\d+):", line):
            labels[found[1]] = len(code)
        elif found := re.match(r"\s*/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?(\S+?)(?:\s+(.*?))?\s*;", line):
            code.append(Instruction(found[2], found[3] or "", bool(found[1]), place, own_line))
        elif (found := re.match(r"\s*/\* 0x([0-9a-f]{16}) \*/", line)) and code:
            bits, last = int(found[1], 16) >> 41, code[-1]
            last.stall, last.writes, last.reads, last.waits = bits & 15, bits >> 5 & 7, bits >> 8 & 7, bits >> 11 & 63
    for instruction in code:
        if instruction.name.startswith("BRA") and (found := re.search(r"\.L_x_\d+", instruction.operands)):
            instruction.target = labels[found[0]]
    return code


def walk(code: list[Instruction], lines: range, trips: Callable[[Place], int]) -> tuple[int, collections.Counter[str]]:
    """One warp's cycles and counts of instructions within these lines. It takes the first arm of each ``if``."""
    cycle, ready, left, at = 0, [0] * 8, dict[int, int](), -1
    counts: collections.Counter[str] = collections.Counter()
    copies, fetched = list[int](), 0  # when each group of asynchronous copies arrives
    while (at := at + 1) < len(code):
        now, kind = code[at], code[at].name.split(".")[0]
        if now.own_line not in lines or kind == "NOP" or now.target == at:
            continue
        cycle = max([cycle, *(ready[slot] for slot in range(6) if now.waits >> slot & 1)])
        if kind == "LDGSTS":
            fetched = cycle + LATENCY[kind]
        elif kind == "LDGDEPBAR":
            copies.append(fetched)
        elif kind == "DEPBAR" and now.operands.startswith("SB0"):
            cycle = max([cycle, *copies[: max(0, len(copies) - int(now.operands.split(",")[1], 16))]])
        ready[now.writes] = max(ready[now.writes], cycle + LATENCY.get(kind, OTHER_LATENCY))
        ready[now.reads] = max(ready[now.reads], cycle + READ_LATENCY)
        cycle += max(1, now.stall) + BARRIER * (kind == "BAR") + TENSOR_CORE_WAIT * ("WARPGROUP.DEPBAR" in now.name)
        words = _words(now.name)
        counts.update({kind: 1, "all": 1, "bookkeeping": kind in BOOKKEEPING, "l1": words * (kind in THROUGH_L1)})
        counts["scalar loads"] += kind == "LDG" and words == 1
        if now.target is not None and now.target < at:
            left[at] = (left.get(at) or trips(now.place)) - 1
            at = now.target - 1 if left[at] > 0 else at
        elif now.target is not None and now.name == "BRA" and not now.is_conditional and "P" not in now.operands:
            at = now.target - 1
    return cycle, counts


def _words(name: str) -> int:
    """That one thread moves."""
    if name.startswith(("LDSM", "STSM")) and name[-1] in "24":
        return int(name[-1])
    return 4 if ".128" in name else 2 if ".64" in name else 1
