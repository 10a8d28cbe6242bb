"""The examples and the GPU bundle's programs, on the stand-in."""

from support import ROOT, python


def test_ctypes_example():
    assert python(ROOT / "python/examples/c_api.py", CUDASIM_BYTES=1).stdout.splitlines() == [
        "allocated 100 MiB; the pool owns it: True",
        "its last byte is 42",
        "held after a trim: 0 bytes",
    ]


def test_the_transformer_reserves_least_under_the_pool():
    table = python(ROOT / "python/examples/transformer.py", "--steps=12", "--layers=2").stdout
    rows = {line.split()[0]: line.split() for line in table.splitlines()[2:]}
    allocated, reserved = ({name: float(row[column]) for name, row in rows.items()} for column in (1, 3))
    assert allocated["vmmpool"] == allocated["expandable"], table
    assert reserved["vmmpool"] <= min(reserved["default"], reserved["expandable"], 1.1 * allocated["vmmpool"]), table
    assert table.count("not computed") == 3


def test_the_bundles_feature_checks_run():
    report = python(ROOT / "python/gpu/features.py", CUDASIM_BYTES=1, CUDASIM_DEVICES=2).stdout
    assert len(report.split("no results to compare. These ran:")[1].split()) == 8
