"""Builds the wheel's compiled files: the library, the command with what it loads, and the DLPack deleter."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MACHINE = platform.machine()

# zig compiles and links against glibc 2.28, whatever this machine has.
COMPILER = f'#!/bin/sh\nexec cargo-zigbuild zig cc -- -fno-sanitize=all -target {MACHINE}-linux-gnu.2.28 "$@"\n'


class LibraryHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("vmmpool has no editable install, since it holds a compiled library: leave out -e")
        if sys.platform != "linux":
            raise RuntimeError("vmmpool runs on Linux only")
        if not shutil.which("cargo"):
            raise RuntimeError("building vmmpool needs Rust, and `cargo` was not found: install it with rustup")
        self._scratch = tempfile.TemporaryDirectory()
        self._compiler = self._write_compiler()
        # A library's file has no hash in its name. Naming the target keeps it from replacing the one that `make` built.
        library = ("--lib", "--target", f"{MACHINE}-unknown-linux-gnu")
        # The command looks for the next three where they are put here: see tools/cli/src/locate.rs.
        files = {
            "vmmpool": self._rust("vmmpool", "-p", "vmmpool-cli", "--bin", "vmmpool"),
            "libvmmpool.so.1": self._rust("libvmmpool.so", "-p", "vmmpool", *library),
            "sim/libcuda.so.1": self._rust("libcudasim.so", "-p", "cudasim", *library),
            "libvmmpool_preload.so": self._preload(),
            "libvmmpool_dlpack.so": self._c("libvmmpool_dlpack.so", "python/dlpack.c"),
            "_adapter/vmmpool.h": "include/vmmpool.h",
        }
        build_data["force_include"].update({source: f"vmmpool/{name}" for name, source in files.items()})
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_28_{MACHINE}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _run(self, *command: str) -> bytes:
        environment = {**os.environ, "CARGO_ZIGBUILD_PYTHON_PATH": sys.executable}
        return subprocess.check_output(command, cwd=self.root, env=environment)

    def _write_compiler(self) -> str:
        """pip installs zig at a new path for each build, and cargo compiles again for a linker at a new path."""
        workspace = json.loads(self._run("cargo", "metadata", "--no-deps", "--format-version=1"))
        script = Path(workspace["target_directory"], "wheel-cc")
        script.parent.mkdir(parents=True, exist_ok=True)
        if not script.exists() or script.read_text() != COMPILER:
            script.write_text(COMPILER)
        script.chmod(0o755)
        return str(script)

    def _rust(self, name: str, *selection: str) -> str:
        """Only the last crate is told of the linker, so the others are shared with any earlier build."""
        options = ("--release", "--locked", "--message-format=json-render-diagnostics")
        messages = self._run("cargo", "rustc", *options, *selection, "--", f"-Clinker={self._compiler}")
        files: list[str] = [file for line in messages.splitlines() for file in json.loads(line).get("filenames", ())]
        return next(file for file in files if file.endswith(f"/{name}"))

    def _c(self, name: str, *arguments: str) -> str:
        built = os.path.join(self._scratch.name, name)
        options = ("-std=gnu11", "-O2", "-s", "-fPIC", "-shared", f"-Wl,-soname,{name}")
        self._run(self._compiler, *options, *arguments, "-o", built)
        return built

    def _preload(self) -> str:
        """As tools/make/install.mk builds it, since a machine that has Rust may lack make."""
        folder = Path(self.root, "tools/interpose")
        text = json.dumps((folder / "unreached.txt").read_text(encoding="utf-8"), ensure_ascii=False)
        Path(self._scratch.name, "unreached.h").write_text(f"#define UNREACHED {text}\n", encoding="utf-8")
        sources = sorted(str(source) for source in folder.glob("*.c") if source.name != "wrap.c")
        options = ("-Iinclude", f"-I{self._scratch.name}", "-Wl,-z,defs,-rpath,$ORIGIN", "-ldl", "-pthread")
        versions = "-Wl,--version-script=tools/interpose/preload.map"
        return self._c("libvmmpool_preload.so", *sources, *options, versions)
