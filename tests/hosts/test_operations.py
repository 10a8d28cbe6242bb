"""Every name in docs/operations.md exists. Rust's column is checked in test_rust.py, and Ruby's in ruby/test."""

import re
import sys
import unittest

from installed import CXX, ROOT, WORK, run


def column(language):
    """The name and the arguments of each call in a column."""
    lines = (ROOT / "docs/operations.md").read_text().splitlines()
    head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|"))
    calls = [call for row in rows for call in re.findall(r"`([^`(]+)(.*?)`", row[head.index(language)])]
    assert calls, language
    return calls


class Operations(unittest.TestCase):
    def test_c_has_every_function_and_kind_of_the_header(self):
        header = (ROOT / "include/vmmpool.h").read_text()
        functions = re.findall(r"^(?:pool_status |void \*|const char \*)(\w+)\(", header, re.M)
        kinds = re.findall(r"^#define (POOL_KIND_\w+)", header, re.M)
        self.assertCountEqual([name for name, _ in column("C")], functions + kinds)

    def test_cpp(self):
        lines = ["#include <vmmpool/sharing.hpp>"]
        for number, (name, _) in enumerate(column("C++")):
            owner, using = name.rpartition("::")[0], f"using vmmpool::{name};"
            lines.append(f"struct probe{number} : vmmpool::{owner} {{ {using} }};" if owner else using)
        (WORK / "names.cpp").write_text("\n".join(lines))
        run(*CXX, "-fsyntax-only", f"-I{ROOT}/include", "names.cpp")

    def test_python(self):
        wanted = [(name, re.findall(r"(\w+)=", arguments)) for name, arguments in column("Python")]
        program = f"""
import inspect, operator, vmmpool
for name, keywords in {wanted}:
    try:
        found = operator.attrgetter(name)(vmmpool)
    except AttributeError:
        print(name)
        continue
    for keyword in keywords:
        if keyword not in inspect.signature(found).parameters:
            print(name, keyword)
"""
        missing = run(sys.executable, "-B", "-c", program, PYTHONPATH=ROOT / "python").stdout.splitlines()
        self.assertEqual(missing, [])
