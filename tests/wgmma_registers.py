"""Checks that no SASS instruction writes the A registers of a wgmma that may still be running.

Before CUDA 13.3, ptxas can reuse them too early (https://github.com/triton-lang/triton/issues/9433).
The argument is a folder with `.sass` files from `nvdisasm --print-code`.
"""

import re
import sys
from pathlib import Path

INSTRUCTION = re.compile(r"\s*(?:/\*\w+\*/)?\s*(@\S+ )?([A-Z][\w.]*)\s*(.*?)\s*;")
REGISTER = re.compile(r"R(\d+)")
A_WORDS = 4

# No wait leaves more groups than this running, so older ones count as one.
MOST_GROUPS = 8


def parse(text):
    """The instructions as (is guarded, opcode, operands), and the position of each label."""
    code, labels = [], {}
    for line in text.splitlines():
        if found := INSTRUCTION.match(line):
            code.append((bool(found[1]), found[2], found[3].split(", ")))
        elif line.endswith(":"):
            labels[line[:-1]] = len(code)
    return code, labels


def registers(operand, count):
    found = REGISTER.fullmatch(operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def written(opcode, operands):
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


def hazards(text):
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
    work = [(0, (frozenset(),))]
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


def main(folder):
    results = {path: hazards(path.read_text()) for path in folder.rglob("*.sass")}
    wrong = {path: found for path, (found, _) in results.items() if found}
    for path, found in wrong.items():
        print(f"{path}: a running wgmma reads what these write:", *found, sep="\n  ")
    counts = [count for _, count in results.values()]
    print(f"{sum(counts)} wgmmas take A from registers, in {len(counts)} programs")
    return bool(wrong) or not counts or not all(counts)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
