"""The record's two files: reading them, writing them, and saying how two records differ.

>>> code = {("k", "tiled", "sm_80"): "0a 64", ("k", "tiled", "sm_86"): "0a 64",
...         ("k", "tiled", "sm_90a"): "1b 8+96"}
>>> print(write_code(code), end="")
<BLANKLINE>
k
  tiled sm_80,sm_86 0a 64
  tiled sm_90a 1b 8+96
>>> read_code(write_code(code)) == code
True
>>> choices = {("k<a, b>", "M=1,N=8", "sm_80"): "gemv", ("k<a, b>", "M=9,N=8", "metal3"): "tiled"}
>>> read_choices(write_choices(choices)) == choices
True
>>> new = {("k", "tiled", "sm_80"): "2c 72", ("k", "tiled", "sm_86"): "2c 72"}
>>> print(*differences(code, new), sep="\\n")
k tiled on sm_80,sm_86: 0a 64 -> 2c 72
k tiled on sm_90a: 1b 8+96 -> nothing
"""

import re
from collections import defaultdict
from collections.abc import Iterator

# By kernel, then variant or case, then architecture.
Table = dict[tuple[str, str, str], str]


def natural(*texts: str) -> list[list[str]]:
    """A key that sorts 9 before 10."""
    return [
        [it.zfill(20) if it.isdigit() else it for it in re.split(r"(\d+)", text)]
        for text in texts
    ]


def by_kernel(table: Table) -> dict[str, dict[str, dict[str, str]]]:
    kernels: dict[str, dict[str, dict[str, str]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for kernel, row, arch in sorted(table, key=lambda key: natural(*key)):
        kernels[kernel][row][arch] = table[kernel, row, arch]
    return kernels


def shared(values: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each distinct value, after the architectures that have it."""
    for value in dict.fromkeys(values.values()):
        yield ",".join(arch for arch in values if values[arch] == value), value


def rows(text: str) -> Iterator[tuple[str, list[str]]]:
    """The words of each indented line, with the heading above it."""
    heading = ""
    for line in text.splitlines():
        if line.startswith(" "):
            yield heading, line.split()
        else:
            heading = line


def write_code(table: Table) -> str:
    text = ""
    for kernel, variants in by_kernel(table).items():
        text += f"\n{kernel}\n"
        for variant, values in variants.items():
            text += "".join(
                f"  {variant} {archs} {it}\n" for archs, it in shared(values)
            )
    return text


def read_code(text: str) -> Table:
    return {
        (kernel, variant, arch): " ".join(value)
        for kernel, (variant, archs, *value) in rows(text)
        for arch in archs.split(",")
    }


def write_choices(table: Table) -> str:
    archs = sorted({arch for _, _, arch in table}, key=natural)
    text = f"\narchitectures\n  {' '.join(archs)}\n"
    for kernel, cases in by_kernel(table).items():
        names = sorted(
            {it for case in cases.values() for it in case.values()}, key=natural
        )
        numbers = {name: str(number) for number, name in enumerate(names)}
        text += f"\n{kernel}\n" + "".join(f"  {numbers[it]} {it}\n" for it in names)
        for case, chosen in cases.items():
            columns = (
                numbers[chosen[arch]] if arch in chosen else "-" for arch in archs
            )
            text += f"  {case} {' '.join(columns)}\n"
    return text


def read_choices(text: str) -> Table:
    table: Table = {}
    archs: list[str] = []
    names: dict[str, str] = {}
    for kernel, (first, *rest) in rows(text):
        if not archs:
            archs = [first, *rest]
        elif first.isdigit():
            names[first] = rest[0]
        else:
            table |= {
                (kernel, first, arch): names[it]
                for arch, it in zip(archs, rest)
                if it != "-"
            }
    return table


def differences(old: Table, new: Table) -> list[str]:
    changes = {
        key: f"{old.get(key, 'nothing')} -> {new.get(key, 'nothing')}"
        for key in old | new
        if old.get(key) != new.get(key)
    }
    return [
        f"{kernel} {row} on {archs}: {change}"
        for kernel, changed in by_kernel(changes).items()
        for row, values in changed.items()
        for archs, change in shared(values)
    ]
