"""The examples and the GPU bundle's programs, on the stand-in."""

import os
import sys

from support import ROOT, python, run

import vmmpool
from vmmpool import _adapter

BUNDLE = ROOT / "build/pytorch-checks"


def check(name, *arguments, **environment):
    return run(BUNDLE / "checks" / name, *arguments, BUNDLE=BUNDLE, PYTHON=sys.executable, **environment).stdout


def test_ctypes_example():
    assert python(ROOT / "python/examples/c_api.py", CUDASIM_BYTES=1).stdout.splitlines() == [
        "allocated 100 MiB; the pool owns it: True",
        "its last byte is 42",
        "held after a trim: 0 bytes",
    ]


def test_the_benchmark_runs():
    rows = run(os.environ["TORCH_PAIR"], vmmpool.library_path(), _adapter.build()).stdout.splitlines()[1:]
    assert [float(row.split()[-1]) > 0 for row in rows] == [True] * 7


def test_the_transformer_reserves_far_less_than_by_default():
    table = check("60-pytorch-transformer", "--steps=12", "--layers=2")
    rows = {line.split()[0]: line.split() for line in table.splitlines()[2:]}
    allocated, reserved = ({name: float(row[column]) for name, row in rows.items()} for column in (1, 3))
    assert allocated["vmmpool"] == allocated["expandable"], table
    assert reserved["vmmpool"] <= min(0.8 * reserved["default"], 1.02 * reserved["expandable"]), table
    assert table.count("not computed") == 3


def test_the_trainer_and_the_generator_take_turns_in_less_than_they_need_together():
    lines = check("62-pytorch-take_turns", "--rounds=2").splitlines()
    room, reserved = int(lines[2].split()[4]), int(lines[2].split()[-2])
    assert reserved <= room < int(lines[3].split()[-4]) and lines[4].endswith("not computed"), lines


def test_the_bundles_feature_checks_run():
    report = check("61-pytorch-features", CUDASIM_BYTES=1, CUDASIM_DEVICES=2)
    assert [row.split()[-1] for row in report.splitlines()[2:]] == ["ran"] * 14, report

    def rows_with_crashes(*arguments):
        command = (sys.executable, ROOT / "python/gpu/crashes.py", *arguments)
        report = run("sh", "-c", '"$@"; echo status $?', "sh", *command, PYTHONUNBUFFERED=None).stdout
        return [" ".join(row.split()) for row in report.splitlines()[2:]]

    assert rows_with_crashes("killed") == ["passes not computed not computed ran", "status 137"]
    assert rows_with_crashes() == [
        "passes not computed not computed ran",
        "segfaults not computed SIGSEGV FAILED",
        "aborts not computed SIGABRT FAILED",
        "raises_by_default exit status 1 not run FAILED",
        "hangs not computed hung FAILED",
        "crashes_at_exit not computed not computed ran",
        "the process of the vmmpool allocator FAILED at its exit: SIGABRT",
        "status 1",
    ]
