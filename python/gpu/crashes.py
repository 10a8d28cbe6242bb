"""Gives features.py features that end badly, for the test that its report survives them. Not part of the bundle."""

from __future__ import annotations

import atexit
import ctypes
import os
import resource
import signal
import sys

import torch
from features import main
from torch import Tensor


def under_the_pool() -> bool:
    return bool(torch.cuda.get_allocator_backend() == "vmmpool")


def passes() -> Tensor:
    return torch.ones(1, device="cuda")


def segfaults() -> Tensor:
    if under_the_pool():
        ctypes.string_at(0)
    return passes()


def aborts() -> Tensor:
    if under_the_pool():
        os.abort()
    return passes()


def raises_by_default() -> Tensor:
    assert under_the_pool()
    return passes()


def hangs() -> Tensor:
    while under_the_pool():
        signal.pause()
    return passes()


def crashes_at_exit() -> Tensor:
    if under_the_pool():
        atexit.register(os.abort)
    return passes()


def kills_the_check() -> Tensor:
    """As the bundle does when the check's time is up."""
    os.kill(os.getppid(), signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.argv[1:] == ["killed"]:
        main([passes, kills_the_check], 600)
    else:
        main([passes, segfaults, aborts, raises_by_default, hangs, crashes_at_exit], 600, patience=0.01)
