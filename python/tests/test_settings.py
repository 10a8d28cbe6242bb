"""Settings of the pool, of PyTorch and of NCCL hold together, and none is lost silently."""

import os
import pwd
from types import SimpleNamespace

import pytest
import torch
from support import GIB, MIB, block, sim

import vmmpool

each_route = pytest.mark.parametrize("install", [vmmpool.torch.install, vmmpool.torch.install_pluggable])


def assert_room_for(size):
    block(size - 64 * MIB)
    with pytest.raises(RuntimeError, match="CUDA out of memory"):
        block(size + 64 * MIB)


@pytest.mark.parametrize("order", [("limit", "fraction"), ("fraction", "limit")])
@pytest.mark.parametrize("smaller", ["limit", "fraction"])
def test_the_smaller_of_limit_and_fraction_holds(either_route, order, smaller):
    setters = {
        "limit": vmmpool.set_limit,
        "fraction": lambda size: torch.cuda.set_per_process_memory_fraction(size / (4 * GIB) if size else 1.0),
    }
    for name in order:
        setters[name](GIB if name == smaller else 3 * GIB)
    assert_room_for(GIB)
    setters[smaller](None)
    assert_room_for(3 * GIB)
    for name in order:
        setters[name](None)
    assert_room_for(4 * GIB)


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_pluggable_route_obeys_the_configured_fraction(variable):
    os.environ[variable] = "max_split_size_mb:100, per_process_memory_fraction:0.25"
    vmmpool.torch.install_pluggable()
    assert not torch.cuda.is_initialized()
    assert_room_for(GIB)
    assert vmmpool.stats(1)["limit_bytes"] == GIB and not torch._C._cuda_hasPrimaryContext(1)


@pytest.mark.parametrize("value", ["half", "1.5", "nan"])
def test_the_pluggable_route_refuses_a_threshold_that_is_no_share(value):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"garbage_collection_threshold:{value}"
    with pytest.raises(vmmpool.Error, match=f"garbage_collection_threshold must be a number from 0 to 1.*{value}"):
        vmmpool.torch.install_pluggable()


def held_after_a_peak():
    tensors = [block(400 * MIB) for _ in range(8)]
    del tensors
    _kept = block(500 * MIB)
    return sim.held()[0]


@pytest.mark.parametrize(("settings", "collects"), [("", False), ("garbage_collection_threshold:0.5", True)])
@each_route
def test_garbage_collection_threshold(install, settings, collects):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
    # PyTorch read the variable before this process was forked.
    torch._C._accelerator_setAllocatorSettings(settings)
    install()
    torch.cuda.set_per_process_memory_fraction(0.9)
    assert (held_after_a_peak() <= 0.5 * 0.9 * 4 * GIB) == collects


def test_garbage_collection_threshold_set_at_run_time(full):
    torch.cuda.set_per_process_memory_fraction(0.9)
    assert held_after_a_peak() > 3 * GIB
    torch._C._accelerator_setAllocatorSettings("garbage_collection_threshold:0.5")
    assert held_after_a_peak() <= 0.5 * 0.9 * 4 * GIB


@pytest.fixture
def homes(monkeypatch, tmp_path):
    """The account's home is `account`, and HOME is `variable`."""
    for name in ("NCCL_GRAPH_REGISTER", "NCCL_CONF_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("account", "variable"):
        (tmp_path / name).mkdir()
    account = pwd.getpwuid(os.getuid())
    entry = SimpleNamespace(pw_name=account.pw_name, pw_dir=str(tmp_path / "account"))
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: entry)
    monkeypatch.setenv("HOME", str(tmp_path / "variable"))
    monkeypatch.chdir(tmp_path)


ON, OFF = "NCCL_GRAPH_REGISTER=1\n", "NCCL_GRAPH_REGISTER=0\n"


@pytest.mark.parametrize(
    ("environment", "files", "value"),
    [
        ({}, {}, "0"),
        ({"NCCL_GRAPH_REGISTER": "1"}, {"account/.nccl.conf": OFF}, "1"),
        ({}, {"account/.nccl.conf": "NCCL_DEBUG=INFO\n" + ON + OFF, "variable/.nccl.conf": OFF}, "1"),
        ({"NCCL_CONF_FILE": ""}, {"variable/.nccl.conf": ON.strip()}, "1"),
        ({"NCCL_CONF_FILE": "job.conf"}, {"job.conf": ON}, "1"),
        # NCCL reads none of these lines.
        ({"NCCL_CONF_FILE": "missing.conf"}, {"account/.nccl.conf": ON}, "0"),
        ({}, {"account/.nccl.conf": f"#{ON} {ON}export {ON}NCCL_GRAPH_REGISTER = 1\n"}, "0"),
    ],
)
@each_route
def test_nccl_registers_no_captured_buffer_unless_the_user_asks(homes, tmp_path, install, environment, files, value):
    os.environ.update(environment)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    install()
    assert os.environ["NCCL_GRAPH_REGISTER"] == value


@each_route
def test_a_misspelled_setting_is_reported_once_with_the_nearest(capfd, install):
    os.environ.update(VMMPOOL_MAX_IDEL="1G", VMMPOOL_LIMIT="2G")
    install()
    assert_room_for(2 * GIB)
    [line] = [line for line in capfd.readouterr().err.splitlines() if "VMMPOOL_" in line]
    assert "VMMPOOL_MAX_IDEL is not a setting" in line and "Did you mean VMMPOOL_MAX_IDLE?" in line
