import functools
import os
import shutil
import signal
import subprocess
import sys
import unittest

from installed import (
    CUDA,
    CUDA_HEADERS,
    CXX,
    DRIVER,
    NVCC,
    ROOT,
    SHARED_RUNTIME,
    SIM_HEADERS,
    STAND_IN,
    STRICT,
    TESTS,
    WORK,
    Programs,
    cmake,
    environment,
    example,
    flags,
    on_stand_in,
    pkg_config,
    prefix,
    run,
)

UNREACHED = "never reached the pool"
POOLED = {"VMMPOOL_POOL_MALLOC": 1}
PER_THREAD = "-DCUDA_API_PER_THREAD_DEFAULT_STREAM"
MOCKED_SOURCES = {"unchanged": ("unchanged", "unchanged_captures", "unchanged_resets"), "unpooled": ("unpooled",)}


def vmmpool_run(home=None):
    return [(home or prefix()) / "bin/vmmpool", "run", "--"]


@functools.cache
def compiled(*defines):
    path = WORK / f"drop-in{len(defines)}.o"
    includes = [*CUDA_HEADERS, *SIM_HEADERS, *pkg_config("--cflags", "vmmpool")]
    run(*CXX, "-fPIC", "-c", *defines, *includes, TESTS / "drop_in.cpp", "-o", path)
    return path


@functools.cache
def linked(route, *defines):
    """Links against NVIDIA's shared runtime. The stand-in takes its place at run time."""
    path = compiled(*defines).with_suffix(f".{route}")
    extra = {"wrap": flags("vmmpool-wrap"), "preload": [], "so": ["-shared"]}[route]
    run(*CXX, compiled(*defines), *extra, *SHARED_RUNTIME, "-pthread", "-o", path)
    return path


@functools.cache
def mocked_object(name):
    includes = [*CUDA_HEADERS, *SIM_HEADERS, *pkg_config("--cflags", "vmmpool")]
    run(*CXX, "-c", "-fPIC", *includes, TESTS / f"{name}.cpp", "-o", f"{name}.o")
    return WORK / f"{name}.o"


@functools.cache
def mock():
    run(*CXX, "-shared", mocked_object("unpooled_mock"), "-o", "libunpooled.so")
    return WORK / "libunpooled.so"


@functools.cache
def mocked(name, route):
    """A program that gets the calls which the stand-in runtime lacks from a mock, ahead of that runtime."""
    extra, path = flags("vmmpool-wrap") if route == "wrap" else [], WORK / f"{name}.{route}"
    libraries = ["-Wl,--no-as-needed", mock(), *SHARED_RUNTIME, *DRIVER, "-pthread"]
    run(*CXX, *map(mocked_object, MOCKED_SOURCES[name]), *extra, *libraries, "-o", path)
    return path


@functools.cache
def plugin_host():
    run("cc", *STRICT, "-D_GNU_SOURCE", TESTS / "plugin_host.c", "-ldl", "-o", "host")
    return WORK / "host"


class Route:
    def test_cases(self):
        self.run_cases(*self.command())
        self.run_cases(*self.command(), **POOLED)

    def test_what_a_program_observes_is_unchanged(self):
        self.run_cases(*self.mocked("unchanged"))

    def test_unpooled_calls_get_the_idle_memory(self):
        self.run_cases(*self.mocked("unpooled"))

    def test_a_free_of_a_pooled_block_spares_captures_too(self):
        on_stand_in(*self.mocked("unchanged"), "a_free_spares_the_captures_that_cudas_does", **POOLED)

    def test_cases_with_per_thread_streams(self):
        self.run_cases(*self.command(PER_THREAD))

    def test_a_failing_ipc_handle_names_the_setting_that_mends_it(self):
        case = [*self.command(), "ipc_of_pooled_blocks_needs_the_fixed_kind"]
        self.assertIn("VMMPOOL_FIXED=1", on_stand_in(*case, **POOLED).stderr)
        self.assertIn("VMMPOOL_FIXED=1", on_stand_in(*case, CUDASIM_VMM=0, **POOLED).stderr)
        self.assertEqual(on_stand_in(*case, VMMPOOL_FIXED=1, **POOLED).stderr, "")

    def test_on_plain_allocations(self):
        cases = (
            "a_second_free_is_refused_and_harms_nothing",
            "a_device_reset_is_survived",
            "idle_bytes_count_as_free",
            "sim_peer_access_reaches_the_pool",
        )
        for settings in {"VMMPOOL_FIXED": 1}, {"CUDASIM_VMM": 0}:
            for case in cases:
                with self.subTest(case, **settings):
                    on_stand_in(*self.command(), case, **settings, **POOLED)

    def test_it_says_only_what_is_needed(self):
        self.assertEqual(on_stand_in(*self.command(), "blocks_hold_their_bytes").stderr, "")
        self.assertIn("left to CUDA", on_stand_in(*self.command(), "another_context_is_left_to_cuda").stderr)
        failed = on_stand_in(*self.command(), "blocks_hold_their_bytes", status=1, VMMPOOL_LIMIT="lots")
        self.assertIn("VMMPOOL_LIMIT", failed.stderr)


class Wrap(Route, Programs):
    def command(self, *defines):
        return [linked("wrap", *defines)]

    def mocked(self, name):
        return [mocked(name, "wrap")]

    def test_vmmpool_run_hears_of_it(self):
        self.assertEqual(on_stand_in(*vmmpool_run(), *self.command(), "blocks_hold_their_bytes").stderr, "")

    def test_calls_from_an_archive_later_on_the_link_line(self):
        run("ar", "rcs", "libcases.a", compiled())
        run(*CXX, *flags("vmmpool-wrap"), "libcases.a", *SHARED_RUNTIME, "-pthread", "-o", "from-archive")
        on_stand_in(WORK / "from-archive", "blocks_hold_their_bytes")


class Preload(Route, Programs):
    def command(self, *defines):
        return [*vmmpool_run(), linked("preload", *defines)]

    def mocked(self, name):
        return [*vmmpool_run(), mocked(name, "preload")]

    def test_a_runtime_outside_the_global_scope(self):
        on_stand_in(*vmmpool_run(), plugin_host(), linked("so"), "foreign_pointers_are_forwarded")

    def test_each_caller_gets_its_own_runtime(self):
        (WORK / "12.map").write_text("libcudart.so.12 { global: cuda*; };")
        shared = ["cc", *STRICT, "-shared", "-fPIC", TESTS / "second_runtime.c"]
        run(*shared, "-DRUNTIME", "-Wl,--version-script=12.map", "-o", WORK / "libcudart.so.12")
        run(*shared, WORK / "libcudart.so.12", "-o", "on-12.so")
        host = [*vmmpool_run(), plugin_host(), WORK / "on-12.so"]
        on_stand_in(*host, LD_PRELOAD=STAND_IN / "libcudart.so.13")
        # Now the other runtime is the first.
        on_stand_in(*self.command(), "out_of_memory_is_cudas_error", LD_PRELOAD=WORK / "libcudart.so.12")

    def test_a_library_in_front_of_the_runtime_keeps_its_place(self):
        run("cc", *STRICT, "-shared", "-fPIC", "-DRUNTIME", TESTS / "second_runtime.c", "-o", "in-front.so")
        case = [*self.command(), "a_device_reset_is_survived"]
        self.assertIn("cudaDeviceReset", on_stand_in(*case, LD_PRELOAD=WORK / "in-front.so", status=1).stderr)

    def test_a_grandchild_counts_as_reaching_the_pool(self):
        script = f"{linked('preload')} blocks_hold_their_bytes && /bin/true"
        self.assertEqual(on_stand_in(*vmmpool_run(), "sh", "-c", script).stderr, "")

    def test_ahead_of_a_preloaded_runtime(self):
        on_stand_in(*self.command(), "blocks_hold_their_bytes", LD_PRELOAD=STAND_IN / "libcudart.so.13")

    def test_from_a_folder_with_a_space(self):
        home = shutil.copytree(prefix(), WORK / "my pool", symlinks=True)
        on_stand_in(*vmmpool_run(home), linked("preload"), "blocks_hold_their_bytes")
        refusal = run(*vmmpool_run(home.rename(WORK / "my:pool")), "true", status=2)
        self.assertIn("':'", refusal.stderr)

    def test_by_hand_it_speaks_only_of_programs_that_use_cuda(self):
        library = prefix() / "lib/libvmmpool_preload.so"
        self.assertEqual(run("sh", "-c", "/bin/true", LD_PRELOAD=library).stderr, "")
        self.assertEqual(on_stand_in(linked("preload"), "blocks_hold_their_bytes", LD_PRELOAD=library).stderr, "")
        # Asked for no case, it loads CUDA and allocates nothing.
        self.assertIn(UNREACHED, on_stand_in(linked("preload"), LD_PRELOAD=library).stderr)


class BesideCuda(Programs):
    def test_what_is_called_unchanged_holds_with_no_replacement(self):
        self.run_cases(mocked("unchanged", "preload"), skip="replaced_")

    def test_both_routes_at_once(self):
        on_stand_in(*vmmpool_run(), mocked("unchanged", "wrap"), "a_free_spares_the_captures_that_cudas_does")
        on_stand_in(*vmmpool_run(), mocked("unchanged", "wrap"), "what_is_called_free_can_be_had_from_the_driver")
        on_stand_in(*vmmpool_run(), mocked("unchanged", "wrap"), "asynchronous_memory_outlives_resets")

    def test_the_benchmark_meets_its_targets(self):
        benchmark, traces = [sys.executable, ROOT / "tools/bench/replacement.py"], ROOT / "tests/traces"
        run(*benchmark, traces / "resnet50-train.trace.gz", traces / "survivors")
        columns = traces / "survivors/survivors-columns.trace.gz"
        self.assertIn("a fifth", run(*benchmark, columns, status=1, VMMPOOL_MAX_IDLE=0).stderr)
        self.assertIn("fails with it", run(*benchmark, columns, status=1, VMMPOOL_LIMIT="2M").stderr)


class Example(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.source = example("drop-in")
        nvcc = [f"-DCMAKE_CUDA_COMPILER={CUDA}/bin/nvcc", "-DCMAKE_CUDA_ARCHITECTURES=90"]
        cls.built = cmake(cls.source, *nvcc, "-DCMAKE_CUDA_FLAGS=-Werror=all-warnings")
        # NVIDIA's static runtime does not run on the stand-in, so that build never allocates.
        cls.static = shutil.copy(cls.built / "wrapped", WORK / "static")
        cmake(cls.source, "-DCMAKE_CUDA_RUNTIME_LIBRARY=Shared")

    def assert_pooled(self, *command):
        # With only one cuMemAlloc to be had, the other steps must reuse it.
        done = on_stand_in(*command, CUDASIM_FAIL="cuMemAlloc:2:2:1000")
        self.assertEqual((done.stdout, done.stderr), ("100 steps done\n", ""))

    def assert_calls_only_the_hooks(self, program):
        self.assertNotIn("libcudart", run("readelf", "-d", program).stdout)
        main = run("objdump", "--disassemble=main", program).stdout
        self.assertIn("<__wrap_cudaFree>", main)
        self.assertNotIn("<cudaFree>", main)

    def test_wrapped_by_cmake(self):
        self.assert_pooled(self.built / "wrapped")
        self.assert_calls_only_the_hooks(self.static)

    def test_wrapped_by_nvcc_and_pkg_config(self):
        run(*NVCC, "-forward-unknown-to-host-compiler", "main.cu", *flags("vmmpool-wrap"), cwd=self.source)
        self.assert_calls_only_the_hooks(self.source / "a.out")

    def test_preloaded(self):
        self.assert_pooled(*vmmpool_run(), self.built / "plain")
        on_stand_in(self.built / "plain", CUDASIM_FAIL="cuMemAlloc:2:2:1000", status=1)

    def test_no_device_is_cudas_error(self):
        for command in [self.built / "wrapped"], [*vmmpool_run(), self.built / "plain"]:
            self.assertIn("CUDA error 100:", on_stand_in(*command, CUDASIM_DEVICES=0, status=1).stderr)

    def test_nvidias_runtime_answers_through_the_hooks(self):
        # With no driver that answer is an error, and it is the runtime's own.
        real = {"LD_LIBRARY_PATH": CUDA / "lib", "status": None}
        plain = run(self.built / "plain", **real)
        self.assertRegex(plain.stdout + plain.stderr, "^(CUDA error|100 steps)")
        for command in [self.static], [self.built / "wrapped"], [*vmmpool_run(), self.built / "plain"]:
            hooked = run(*command, **real)
            self.assertEqual((hooked.returncode, hooked.stdout), (plain.returncode, plain.stdout))
            self.assertEqual(hooked.stderr.splitlines()[:1], plain.stderr.splitlines()[:1])

    def test_a_static_runtime_is_named_as_a_reason(self):
        run(*NVCC, "main.cu", "-o", "unwrapped", cwd=self.source)
        said = run(*vmmpool_run(), self.source / "unwrapped", status=None).stderr
        self.assertRegex(said, f"(?s)unwrapped {UNREACHED}.*-cudart shared")


class Run(unittest.TestCase):
    def test_arguments_output_and_status_pass_through(self):
        done = run(*vmmpool_run(), "sh", "-c", 'printf "%s|" "$@"; exit 7', "sh", "--help", "a b", "", status=7)
        self.assertEqual(done.stdout, "--help|a b||")
        self.assertEqual(done.stderr.count(UNREACHED), 1)

    def test_the_dashes_are_optional(self):
        self.assertEqual(run(*vmmpool_run()[:-1], "echo", "-n", "--help").stdout, "--help")

    def test_a_program_that_cannot_start(self):
        self.assertIn("cannot run no-such-program", run(*vmmpool_run(), "no-such-program", status=127).stderr)
        self.assertNotIn(UNREACHED, run(*vmmpool_run(), TESTS / "check.h", status=126).stderr)

    def started(self, script):
        command = [*vmmpool_run(), "sh", "-c", script]
        process = subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.enterContext(process)
        process.stdout.readline()
        return process

    def test_a_signal_reaches_the_program(self):
        process = self.started("trap 'exit 9' USR1; echo; for i in $(seq 300); do sleep 0.1; done")
        os.kill(process.pid, signal.SIGUSR1)
        self.assertEqual(process.wait(20), 9)

    def test_it_dies_with_the_program_and_the_program_with_it(self):
        for number in signal.SIGTERM, signal.SIGKILL:
            process = self.started("echo; exec sleep 60")
            os.kill(process.pid, number)
            # The output ends only when the program has.
            process.communicate(timeout=20)
            self.assertEqual(process.returncode, -number)
