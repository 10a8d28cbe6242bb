from installed import (
    CUDA,
    CUDA_HEADERS,
    CXX,
    DRIVER,
    NVCC,
    STRICT,
    TESTS,
    WHEELS,
    WORK,
    Programs,
    cmake,
    example,
    flags,
    on_stand_in,
    pkg_config,
    prefix,
    run,
)

RMM_HEADERS = [
    word
    for folder in ("librmm/include", "librmm/include/rapids", "rapids_logger/include")
    for word in ("-isystem", WHEELS / folder)
]
RMM_LIBRARIES = [
    word
    for name in ("rmm", "rapids_logger")
    for folder in WHEELS.glob(f"*{name}/lib64")
    for word in (f"-L{folder}", f"-Wl,-rpath,{folder},--no-as-needed", f"-l{name}")
]
RMM = [*RMM_HEADERS, *CUDA_HEADERS, *RMM_LIBRARIES, f"-L{CUDA}/lib", "-lcudart"]


class Buffer(Programs):
    def test_cases(self):
        # Unoptimized, so that the linker has to choose between the files' inline functions.
        sources = [TESTS / "buffer.cpp", TESTS / "per_thread.cpp"]
        run(*CXX, "-O0", "-pedantic", "-Wshadow", *sources, *flags(), *DRIVER, "-o", "buffer-cases")
        self.run_cases(WORK / "buffer-cases")

    def test_example(self):
        built = cmake(example("buffer"), "-DCMAKE_CXX_FLAGS=" + " ".join(STRICT))
        self.assertRegex(on_stand_in(built / "buffer").stdout, r"(?s)^4 batches fit.*limit.*one buffer of 256 MiB")


class Sharing(Programs):
    def test_cases(self):
        run(*CXX, "-pedantic", "-Wshadow", TESTS / "sharing.cpp", *flags(), *DRIVER, "-o", "sharing-cases")
        self.run_cases(WORK / "sharing-cases")


class Thrust(Programs):
    def test_cases(self):
        for name, cccl in ("toolkit", CUDA / "include/cccl"), ("rmm", WHEELS / "librmm/include/rapids"):
            with self.subTest(cccl=name):
                host = ["-isystem", cccl, "-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP"]
                run(*CXX, *host, TESTS / "thrust.cpp", *flags(), *DRIVER, "-o", "thrust-cases")
                self.run_cases(WORK / "thrust-cases")

    def test_example(self):
        folder = example("thrust")
        run(*NVCC, "-cudart=shared", "main.cu", *pkg_config("--cflags", "--libs", "vmmpool"),
            f"-Xlinker=-rpath={prefix()}/lib", cwd=folder)  # fmt: skip
        # The stand-in's kernels compute nothing, so only the memory is judged.
        self.assertIn("2 blocks, 0 still live", on_stand_in(folder / "a.out").stdout)


class TensorRT(Programs):
    def test_cases(self) -> None:
        headers = ["-isystem", WHEELS / "tensorrt", *CUDA_HEADERS]
        run(*CXX, *headers, TESTS / "tensorrt.cpp", *flags(), *DRIVER, "-o", "tensorrt-cases")
        self.run_cases(WORK / "tensorrt-cases")


class Resource(Programs):
    def test_cases(self):
        run(*CXX, TESTS / "rmm.cpp", *flags(), *RMM, *DRIVER, "-o", "rmm-cases")
        self.run_cases(WORK / "rmm-cases")

    def test_example(self):
        folder = example("rmm")
        run(*CXX, "main.cpp", *flags(), *RMM, cwd=folder)
        self.assertEqual(on_stand_in(folder / "a.out").stdout, "RMM counts 67108864 bytes, and the pool 67108864\n")

    def test_an_older_cccl_is_named(self):
        old = ["-isystem", CUDA / "include/cccl", *CUDA_HEADERS, *pkg_config("--cflags", "vmmpool")]
        refusal = run(*CXX, "-E", *old, prefix() / "include/vmmpool/resource.hpp", status=1)
        self.assertIn("needs CCCL 3.1", refusal.stderr)
