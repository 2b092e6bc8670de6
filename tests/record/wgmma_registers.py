"""Checks that no SASS instruction writes the A registers of a wgmma that may still be running.

Before CUDA 13.3, ptxas can reuse them too early (https://github.com/triton-lang/triton/issues/9433).
It reads the output of `nvdisasm --print-code`.
"""

import re

INSTRUCTION = re.compile(r"\s*(?:/\*\w+\*/)?\s*(@\S+ )?([A-Z][\w.]*)\s*(.*?)\s*;")
REGISTER = re.compile(r"R(\d+)")
A_WORDS = 4

# No wait leaves more groups than this running, so older ones count as one.
MOST_GROUPS = 8


def parse(text: str) -> tuple[list[tuple[bool, str, list[str]]], dict[str, int]]:
    """The instructions as (is guarded, opcode, operands), and the position of each label."""
    code = []
    labels = {}
    for line in text.splitlines():
        if found := INSTRUCTION.match(line):
            code.append((bool(found[1]), found[2], found[3].split(", ")))
        elif line.endswith(":"):
            labels[line[:-1]] = len(code)
    return code, labels


def registers(operand: str, count: int) -> frozenset[int]:
    found = REGISTER.fullmatch(operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def written(opcode: str, operands: list[str]) -> frozenset[int]:
    """A result is the first operand, or follows a predicate that is one too."""
    name, *parts = opcode.split(".")
    has_two = name in ("SHFL", "LOP3") or name.startswith("ATOM")
    result = operands[has_two and operands[0].startswith("P")]
    if name.endswith("GMMA"):
        return registers(result, int(parts[0].split("x")[1]) // 2)
    if "128" in parts or name == "LDSM" and "4" in parts:
        return registers(result, 4)
    is_pair = {"64", "WIDE"} & set(parts) or name == "LDSM" and "2" in parts
    return registers(result, 2 if is_pair or opcode == "CS2R" else 1)


def hazards(text: str) -> tuple[list[str], int]:
    """The instructions that write such registers on any path, and how many wgmmas have them.

    >>> loop = '''.L_x_0:
    ... LDS.64 R%d, [R0] ;
    ... HGMMA.64x8x16.F32 R24, R8, gdesc[UR4], R24, gsb0 ;
    ... WARPGROUP.DEPBAR.LE gsb0, 0x%d ;
    ... @P0 BRA `(.L_x_0) ;
    ... EXIT ;'''
    >>> hazards(loop % (10, 0)), hazards(loop % (12, 1))
    (([], 1), ([], 1))
    >>> hazards(loop % (10, 1))
    (['LDS.64 R10, [R0]'], 1)
    """
    code, labels = parse(text)
    found, products, seen = set(), set(), set()
    # The A registers of each group that may be running, oldest first. The last is still open.
    work: list[tuple[int, tuple[frozenset[int], ...]]] = [(0, (frozenset(),))]
    while work:
        at, groups = state = work.pop()
        if state in seen or at == len(code):
            continue
        seen.add(state)
        is_guarded, opcode, operands = code[at]
        if is_guarded:
            work.append((at + 1, groups))
        if any(written(opcode, operands) & group for group in groups):
            found.add(at)
        if "GMMA" in opcode:
            a = registers(operands[1], A_WORDS)
            products.update([at] if a else [])
            groups = (*groups[:-1], groups[-1] | a)
            if operands[-1] == "gsb0":
                groups = (*groups, frozenset())
            if len(groups) > MOST_GROUPS + 1:
                groups = (groups[0] | groups[1], *groups[2:])
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-int(operands[1], 16) - 1 :]
        assert not opcode.startswith(("BRX", "JMX")), "a branch's target is unknown"
        if opcode.startswith("BRA"):
            work.append((labels[operands[-1].strip("`()")], groups))
        is_jump = opcode == "BRA" and len(operands) == 1
        if not is_jump and not opcode.startswith(("EXIT", "RET")):
            work.append((at + 1, groups))
    texts = [f"{code[at][1]} {', '.join(code[at][2])}" for at in sorted(found)]
    return texts, len(products)
