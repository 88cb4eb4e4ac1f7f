"""Finds, in SASS, the wgmmas that read a shared-memory descriptor from registers that hold none, or a lost operand.

ptxas 12.8 can leave a descriptor out of one arm of a branch, and the product is then garbage. So this follows two marks
through the code: LOW for what comes of an address cut to 14 bits, and HIGH for what comes of a descriptor's constant
upper word. Where paths join, a register keeps only the marks that it has on all of them.
"""

import functools
import operator
import re
from typing import NamedTuple

LOW, HIGH = 1, 2
NO_RESULT = re.compile(r"U?[IF]SETP|[HQ]GMMA|BAR|R2P|NANOSLEEP|WARPSYNC|ST|RED\b|REDG|UTMA|SYNCS")


class Instruction(NamedTuple):
    address: int
    is_predicated: bool
    name: str
    operands: str


def instructions_of(sass):
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([^\s;]+) ?(.*?)\s*;", sass)
    return [Instruction(int(address, 16), bool(guard), name, operands) for address, guard, name, operands in found]


def run_from(register, count):
    kind, number = re.fullmatch(r"(\D+)(\d+)", register).groups()
    return [f"{kind}{int(number) + at}" for at in range(count)]


def effects_of(x):
    """For each register or stack word that it writes: that, the places that it is made from, and its own marks."""
    registers = re.findall(r"\bU?R\d+", x.operands)
    count = 4 if ".128" in x.name else 2 if re.search(r"\.64|WIDE|CS2R", x.name) else 1
    if x.name.startswith(("STL", "LDL")):
        offset = re.search(r"0x\w+", x.operands)
        words = run_from(f"stack{int(offset[0], 16) // 4 if offset else 0}", count)
        if x.name.startswith("LDL"):
            return [(to, [word], 0) for to, word in zip(run_from(registers[0], count), words, strict=True)]
        sources = run_from(registers[1], count) if len(registers) > 1 else ["RZ"] * count
        return [(word, [source], 0) for word, source in zip(words, sources, strict=True)]
    if NO_RESULT.match(x.name) or not re.match(r"(!?U?P\w, )*U?R\d", x.operands):
        return []
    text = f"{x.name} {x.operands}"
    own = LOW * bool(re.search(r"SGXT.* 0x[ef]$|LOP3.* 0x[37]f\w\w,", text))
    own |= HIGH * bool(re.search(r"0x([48c]00000|[37b]fffff)\w\w\b", text))
    return [
        (to, [run_from(source, count)[at] for source in registers[1:]] if x.name == "UIADD3.64" else registers[1:], own)
        for at, to in enumerate(run_from(registers[0], count))
    ]


def successors_of(code):
    places, result = {x.address: at for at, x in enumerate(code)}, []
    for at, x in enumerate(code):
        is_branch = x.name.startswith("BRA")
        falls = x.is_predicated or (is_branch and "," in x.operands) or not x.name.startswith(("BRA", "BRX", "EXIT"))
        result.append([at + 1] * (falls and at + 1 < len(code)))
        if is_branch:
            result[-1].append(places[int(x.operands.split()[-1], 16)])
    return result


def lacks_a_descriptor(x, marks):
    """Its four registers hold one for each operand, unless the first operand is in registers itself."""
    words = [marks.get(name, 0) for name in run_from(re.search(r"gdesc\[(UR\d+)", x.operands)[1], 4)]
    firsts = (0, 2) if re.match(r"R\d+, gdesc", x.operands) else (2,)
    return not all(words[at] & LOW and words[at + 1] & HIGH for at in firsts)


def stale_descriptors(sass):
    """The addresses of such wgmmas."""
    code = instructions_of(sass)
    effects, successors = [*map(effects_of, code)], successors_of(code)
    leaders = {0} | {to for at, own in enumerate(successors) if own != [at + 1] for to in (*own, at + 1)} - {len(code)}
    entered, waiting, at_dispatch, stale = {}, [], {}, set()
    while waiting or (unreached := leaders - entered.keys()):
        if not waiting:  # The kernel's start, or a warp's own code, which a jump table leads to.
            waiting.append(min(unreached))
            entered[waiting[0]] = dict(at_dispatch)
        marks = dict(entered[at := waiting.pop()])
        while True:
            x = code[at]
            if x.name.startswith("BRX"):
                at_dispatch = dict(marks)
            if "GMMA" in x.name and lacks_a_descriptor(x, marks):
                stale.add(x.address)
            marks |= {
                to: functools.reduce(operator.or_, (marks.get(y, 0) for y in sources + [to] * x.is_predicated), own)
                for to, sources, own in effects[at]
            }
            if successors[at] != [at + 1] or at + 1 in leaders:
                break
            at += 1
        for to in successors[at]:
            common = {name: mark & marks.get(name, 0) for name, mark in entered.get(to, marks).items()}
            if (common := {name: mark for name, mark in common.items() if mark}) != entered.get(to):
                entered[to] = common
                waiting.append(to)
    return sorted(stale)


def lost_operands(sass):
    """The addresses of wgmmas whose operand is loaded before a loop, and overwritten in it. ptxas 12.8 can do that."""
    code = instructions_of(sass)
    written, successors = [{to for to, _, _ in effects_of(x)} for x in code], successors_of(code)

    def is_lost(product, register):
        load = next((at for at in reversed(range(product)) if register in written[at]), None)
        if load is None or not code[load].name.startswith("LDSM"):
            return False
        waiting, seen = [(product + 1, False)], set()
        while waiting:
            at, lost = state = waiting.pop()
            if at == product and lost:
                return True
            if state not in seen and at != product:
                seen.add(state)
                if register in written[at]:  # A load or a move may put it back.
                    lost = not code[at].name.startswith(("LD", "MOV", "IMAD.MOV"))
                waiting += [(to, lost) for to in successors[at]]
        return False

    operands = ((at, re.match(r"R\d+, (R\d+), gdesc", x.operands)) for at, x in enumerate(code) if "GMMA" in x.name)
    return [code[at].address for at, found in operands if found and is_lost(at, found[1])]
