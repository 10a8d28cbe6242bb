"""The examples in projects that take the pool from a git URL, with no `make install`."""

import functools
import json
import re
import shutil
import unittest
from pathlib import Path

from installed import CARGO_HOME, CARGO_TARGET, CUDA, ROOT, TESTS, WORK, on_stand_in, pkg_config, run

# Unoptimized, and beside the Rust example's build, so that the dependencies are compiled once.
CHEAPLY = ["-DVMMPOOL_CARGO_PROFILE=dev", f"-DVMMPOOL_CARGO_TARGET_DIR={CARGO_TARGET}"]


@functools.cache
def repository() -> Path:
    """The working tree, with its uncommitted changes, as a repository of its own."""
    folder = WORK / WORK.name
    shutil.copytree(ROOT, folder, ignore=lambda at, _: [".git", "build", "target"] * (at == str(ROOT)))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init", "-b", "main"], ["add", "."], ["commit", "--no-verify", "--no-gpg-sign", "-m", "All"]:
        run(*git, *command, cwd=folder)
    return folder


def project(name: str, languages: str, text: str) -> Path:
    folder = WORK / name
    folder.mkdir()
    (folder / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.24)\nproject(app {languages})\n{text}")
    return folder


class CMake(unittest.TestCase):
    fetched: Path

    @classmethod
    def setUpClass(cls) -> None:
        text = f"""
            include(FetchContent)
            FetchContent_Declare(vmmpool GIT_REPOSITORY {repository().as_uri()} GIT_TAG main OVERRIDE_FIND_PACKAGE)
            FetchContent_MakeAvailable(vmmpool)
            add_subdirectory("${{vmmpool_SOURCE_DIR}}/examples/buffer" buffer)
            add_executable(wrapped "{TESTS}/wrapped.c")
            target_include_directories(wrapped SYSTEM PRIVATE "{CUDA}/include")
            target_link_libraries(wrapped PRIVATE vmmpool::wrap "-L{CUDA}/lib" cudart)
        """
        folder = project("fetch content", "C CXX", text)
        run("cmake", "-B", "build", *CHEAPLY, cwd=folder)
        run("cmake", "--build", "build", "--parallel", "2", cwd=folder)
        cls.fetched = folder / "build"

    def test_the_cpp_example_by_fetch_content(self) -> None:
        self.assertRegex(on_stand_in(self.fetched / "buffer/buffer").stdout, r"(?s)^4 batches fit.*256 MiB")

    def test_wrap_catches_what_the_installed_one_does(self) -> None:
        on_stand_in(self.fetched / "wrapped")
        option = re.compile(r"--(?:wrap|undefined)=\w+")
        linked = option.findall((self.fetched / "CMakeFiles/wrapped.dir/link.txt").read_text())
        self.assertCountEqual(linked, option.findall(" ".join(pkg_config("--libs", "vmmpool-wrap"))))

    def test_the_c_example_by_add_subdirectory_and_installed_with_the_library(self) -> None:
        clone = self.fetched / "_deps/vmmpool-src"
        text = f"""
            add_subdirectory("{clone}" first EXCLUDE_FROM_ALL)
            add_subdirectory("{clone}" again)
            add_executable(app "{clone}/examples/c/main.c")
            target_link_libraries(app PRIVATE vmmpool::vmmpool)
            set_target_properties(app PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
            install(TARGETS app)
            install(IMPORTED_RUNTIME_ARTIFACTS vmmpool::vmmpool LIBRARY DESTINATION lib)
        """
        folder = project("subdirectory", "C", text)
        run("cmake", "-B", "build", *CHEAPLY, f"-DCMAKE_INSTALL_PREFIX={folder}/installed", cwd=folder)
        run("cmake", "--build", "build", "--target", "install", cwd=folder)
        shutil.rmtree(folder / "build")
        self.assertEqual(on_stand_in(folder / "installed/bin/app").stdout, "100 allocations, 64 MiB at the peak\n")
        self.assertEqual(run("git", "status", "--short", "--ignored", cwd=clone).stdout, "")


class Cargo(unittest.TestCase):
    def tearDown(self) -> None:
        # Cargo keeps a clone of each URL, and this one never comes again.
        for clone in CARGO_HOME.glob(f"git/*/{repository().name}-*"):
            shutil.rmtree(clone)

    def test_the_rust_example(self) -> None:
        folder = shutil.copytree(repository() / "examples/rust", WORK / "rust-from-git")
        manifest = folder / "Cargo.toml"
        source = f"git = {json.dumps(repository().as_uri())}"
        manifest.write_text(manifest.read_text().replace('path = "../.."', source))
        shutil.copy(ROOT / "Cargo.lock", folder)
        run("cargo", "build", cwd=folder, CARGO_TARGET_DIR=CARGO_TARGET)
        program = CARGO_TARGET / "debug/vmmpool-example"
        self.assertEqual(on_stand_in(program).stdout, "[1.0, 2.0, 3.0] in 1 live block\n")
