import json
import shutil

from installed import (
    CARGO_TARGET,
    ROOT,
    STAND_IN,
    STRICT,
    TESTS,
    WORK,
    Programs,
    example,
    flags,
    on_stand_in,
    prefix,
    run,
)
from test_operations import column


class Rust(Programs):
    """The example, on the packaged crate and another CUDA version than its own, and tests in the same project."""

    @classmethod
    def setUpClass(cls):
        run("cargo", "package", "--no-verify", "--allow-dirty", "--exclude-lockfile", f"--target-dir={WORK}", cwd=ROOT)
        (archive,) = WORK.glob("package/*.crate")
        run("tar", "xf", archive)
        cls.crate = WORK / archive.stem
        cls.project = example("rust")
        manifest = cls.project / "Cargo.toml"
        manifest.write_text(manifest.read_text().replace('"../.."', json.dumps(str(cls.crate))))
        shutil.copy(ROOT / "Cargo.lock", cls.project)
        for source, folder in ("buffer.rs", "tests"), ("one_pool.rs", "src/bin"):
            (cls.project / folder).mkdir()
            shutil.copy(TESTS / source, cls.project / folder)
        run("cc", *STRICT, "-shared", "-fPIC", TESTS / "one_pool.c", *flags(), "-o", "libcside.so")

    def cargo(self, *arguments):
        return run("cargo", *arguments, cwd=self.project, CARGO_TARGET_DIR=CARGO_TARGET).stdout

    def build(self, kind, name, *rustc_arguments):
        output = self.cargo("rustc", "--message-format=json-render-diagnostics", kind, name, "--", *rustc_arguments)
        artifacts = (json.loads(line) for line in output.splitlines())
        return next(a["executable"] for a in artifacts if a.get("executable") and a["target"]["name"] == name)

    def test_example(self):
        self.assertEqual(
            on_stand_in(self.build("--bin", "vmmpool-example")).stdout, "[1.0, 2.0, 3.0] in 1 live block\n"
        )

    def test_the_crate_has_its_licences(self) -> None:
        self.assertIn('license = "MIT OR Apache-2.0"', (self.crate / "Cargo.toml").read_text())
        self.assertCountEqual([path.name for path in self.crate.glob("LICENSE*")], ["LICENSE-APACHE", "LICENSE-MIT"])

    def test_lints(self):
        self.cargo("clippy", "--all-targets", "--", "-Dwarnings")

    def test_the_table_of_operations(self):
        aliases = "use vmmpool::*; type Buffer = vmmpool::Buffer<u8>; type Import = vmmpool::Import<u8>;"
        uses = "\n".join(f"let _ = {name};" for name, _ in column("Rust"))
        (self.project / "src/bin/names.rs").write_text(f"{aliases} fn main() {{ {uses} }}")
        self.build("--bin", "names")

    def test_buffer(self):
        program = self.build("--test", "buffer")
        cases = run(program, "--list", "--format=terse").stdout.replace(": test", "").split()
        self.assertTrue(cases)
        for case in cases:
            for copy, path in ("built in", STAND_IN), ("shared", f"{STAND_IN}:{prefix()}/lib"):
                with self.subTest(case, copy=copy):
                    on_stand_in(program, "--exact", case, LD_LIBRARY_PATH=path)

    def test_one_pool_with_a_library_loaded_before(self):
        self.assertEqual(on_stand_in(self.build("--bin", "one_pool"), "early").stdout, "2 2\n")

    def test_one_pool_with_a_library_loaded_later(self):
        program = self.build("--bin", "one_pool")
        self.assertEqual(on_stand_in(program, LD_LIBRARY_PATH=f"{STAND_IN}:{prefix()}/lib").stdout, "2 2\n")
        # Where the loader cannot find the library, the program offers its built-in copy instead.
        program = self.build("--bin", "one_pool", "-Clink-arg=-Wl,--export-dynamic-symbol=pool_*")
        self.assertEqual(on_stand_in(program).stdout, "2 2\n")

    def test_one_pool_with_a_library_that_has_no_heaps(self):
        older = WORK / "older/libvmmpool.so.1"
        older.parent.mkdir()
        older.write_bytes((prefix() / "lib" / older.name).read_bytes().replace(b"pool_heap_", b"pool_gone_"))
        done = on_stand_in(self.build("--bin", "one_pool"), LD_LIBRARY_PATH=f"{STAND_IN}:{older.parent}")
        self.assertEqual(done.stdout, "2 2\n")
        self.assertIn("too old to have heaps", done.stderr)

    def test_one_pool_with_a_library_that_has_no_graph_heaps(self):
        older = WORK / "no-graph-heaps/libvmmpool.so.1"
        older.parent.mkdir()
        older.write_bytes((prefix() / "lib" / older.name).read_bytes().replace(b"pool_graph_", b"pool_gone__"))
        done = on_stand_in(self.build("--bin", "one_pool"), LD_LIBRARY_PATH=f"{STAND_IN}:{older.parent}")
        self.assertEqual(done.stdout, "2 2\n")
        self.assertEqual(done.stderr, "this process's libvmmpool.so.1 is too old to have graph heaps: update it\n")

    def test_one_pool_with_a_linked_library(self):
        link = f"-Clink-args=-Wl,--no-as-needed {WORK}/libcside.so -Wl,-rpath-link,{prefix()}/lib"
        self.assertEqual(on_stand_in(self.build("--bin", "one_pool", link)).stdout, "2 2\n")
