"""Run by `make test-python`, on the stand-in driver.

PyTorch is imported once, and each test runs in a fork of that process in which CUDA has not
started. So a test chooses its own devices and allocator, and a race that stops the program fails that test alone.
"""

import gc
import importlib
import multiprocessing
import os

import pytest
import torch
from _pytest.runner import runtestprotocol
from support import GIB, sim

import vmmpool


def pytest_configure(config):
    # Some of PyTorch's modules ask for a GPU as they are imported. Asking NVML starts no CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # Seconds that several tests would each spend. The process that only starts the workers runs none.
    if not config.getoption("numprocesses", None):
        importlib.import_module("torch._dynamo")


def pytest_runtest_protocol(item):
    """pytest-forked does this job, but cannot pass pytest 9.2's reports back."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        gc.freeze()
        reports = runtestprotocol(item, log=False)
        theirs.send([item.ihook.pytest_report_to_serializable(config=item.config, report=r) for r in reports])

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    theirs.close()
    try:
        reports = [item.ihook.pytest_report_from_serializable(config=item.config, data=data) for data in ours.recv()]
    except EOFError:
        child.join()
        said = item.config.pluginmanager.getplugin("capturemanager").read_global_capture().err
        text = f"the process ended with status {child.exitcode}\n{said}"
        reports = [pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")]
    child.join()
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    return True


@pytest.fixture(autouse=True)
def devices():
    sim.set(devices=2, capacity=4 * GIB, bytes=1)


@pytest.fixture
def full(devices):
    vmmpool.torch.install()
    torch.cuda.init()


@pytest.fixture
def pluggable(devices):
    vmmpool.torch.install_pluggable()
    torch.cuda.init()


@pytest.fixture(params=["full", "pluggable"])
def either_route(request):
    request.getfixturevalue(request.param)
