"""Builds libvmmpool.so.1 for the wheel."""

import json
import os
import platform
import shutil
import subprocess
import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LibraryHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("vmmpool has no editable install, since it holds a compiled library: leave out -e")
        if sys.platform != "linux":
            raise RuntimeError("vmmpool runs on Linux only")
        if not shutil.which("cargo"):
            raise RuntimeError("building vmmpool needs Rust, and `cargo` was not found: install it with rustup")
        machine = platform.machine()
        target = f"{machine}-unknown-linux-gnu.2.28"
        command = ["cargo-zigbuild", "zigbuild", "--release", "--locked", "--lib", "--target", target]
        messages = subprocess.check_output(
            [*command, "--message-format=json-render-diagnostics"],
            cwd=self.root,
            env={**os.environ, "CARGO_ZIGBUILD_PYTHON_PATH": sys.executable},
        )
        files = (name for line in messages.splitlines() for name in json.loads(line).get("filenames", ()))
        library = next(name for name in files if name.endswith("/libvmmpool.so"))
        build_data["force_include"][library] = "vmmpool/libvmmpool.so.1"
        build_data["force_include"]["include/vmmpool.h"] = "vmmpool/_adapter/vmmpool.h"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_28_{machine}"
