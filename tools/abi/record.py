"""Checks the built libraries and the header against the record of the ABI, or brings the record up to date.

A line of the record is a promise. An update may add lines, and grow a struct at its end, and nothing else.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

TITLE = "# The binary interface on 64-bit Linux. `make abi` adds to it; nothing is ever changed or taken out."
# These serve only the project's own packages, and are no promise.
PRIVATE = "pool_private_"


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def symbols(library: Path) -> Iterator[str]:
    soname = re.findall(r"soname: \[(.*)\]", output("readelf", "-d", library))[0]
    # A name is listed once for all its versions. The versions themselves are absolute symbols.
    listed = map(str.split, output("nm", "-D", "--defined-only", library).splitlines())
    for name in sorted({name.partition("@")[0] for _, kind, name in listed if kind != "A"}):
        if not name.startswith(PRIVATE):
            yield f"symbol {soname} {name}"


def declarations(header: Path) -> Iterator[str]:
    """What the header declares, with the sizes, offsets and values that a C compiler gives it."""
    text = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.DOTALL)
    for line in re.findall(r"^typedef [^{;]*(?=;)", text, re.MULTILINE):
        yield " ".join(line.split())

    prints = [(f"constant {name} %zu", f"(size_t){name}") for name in re.findall(r"#define (POOL_\w+) ", text)]
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, re.DOTALL):
        prints.append((f"size {struct} %zu", f"sizeof({struct})"))
        for kind, field in re.findall(r"(\w[^;]*?) ?\b(\w+);", body):
            prints.append((f"field {struct}.{field} {kind} at %zu", f"offsetof({struct}, {field})"))
    statements = "".join(f'printf("{form}\\n", {value});' for form, value in prints)

    with tempfile.TemporaryDirectory() as name:
        source, program, prototypes = (Path(name, file) for file in ("probe.c", "probe", "prototypes"))
        source.write_text(f"#include <stdio.h>\nint main(void) {{ {statements} }}\n")
        output("gcc", "-include", header, "-aux-info", prototypes, source, "-o", program)
        yield from output(program).splitlines()
        for prototype in re.findall(r"extern (.*\bpool_\w+ \(.*\));", prototypes.read_text()):
            yield f"function {prototype}"


def breaks(recorded: list[str], built: list[str]) -> list[str]:
    """The recorded lines that no longer hold, and new fields that lie inside the old struct."""

    def sizes(lines: list[str]) -> dict[str, int]:
        return {line.split()[1]: int(line.split()[2]) for line in lines if line.startswith("size ")}

    old, new = sizes(recorded), sizes(built)
    grown = {f"size {struct} {size}" for struct, size in old.items() if new.get(struct, 0) > size}
    lost = [f"- {line}" for line in recorded if line not in built and line not in grown]
    fields = (re.fullmatch(r"field (\w+)\..* at (\d+)", line) for line in built if line not in recorded)
    return lost + [f"+ {field[0]}" for field in fields if field and int(field[2]) < old.get(field[1], 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true")
    parser.add_argument("record", type=Path)
    parser.add_argument("header", type=Path)
    parser.add_argument("libraries", type=Path, nargs="+")
    args = parser.parse_args()

    built = [line for library in args.libraries for line in symbols(library)] + list(declarations(args.header))
    recorded = [line for line in args.record.read_text().splitlines() if line and not line.startswith("#")]
    if broken := breaks(recorded, built):
        sys.exit("\n".join([f"This would break programs built against {args.record}:", *broken]))
    if args.update:
        args.record.write_text("\n".join([TITLE, *built, ""]))
    elif added := [f"+ {line}" for line in built if line not in recorded]:
        sys.exit("\n".join([f"Not in {args.record}. To keep these for ever, run 'make abi':", *added]))


if __name__ == "__main__":
    main()
