import unittest

from installed import ROOT, WORK, example, flags, make, on_stand_in, pkg_config, prefix, run

FILES = {
    "bin/vmmpool",
    "include/vmmpool.h",
    "include/vmmpool.hpp",
    "include/vmmpool/resource.hpp",
    "include/vmmpool/rmm.hpp",
    "include/vmmpool/sharing.hpp",
    "include/vmmpool/tensorrt.hpp",
    "include/vmmpool/thrust.hpp",
    "lib/cmake/vmmpool/vmmpool-config-version.cmake",
    "lib/cmake/vmmpool/vmmpool-config.cmake",
    "lib/libvmmpool.so",
    "lib/libvmmpool.so.1",
    "lib/libvmmpool_preload.so",
    "lib/libvmmpool_wrap.a",
    "lib/pkgconfig/vmmpool-wrap.pc",
    "lib/pkgconfig/vmmpool.pc",
    "lib/vmmpool/libcuda.so.1",
    "share/doc/vmmpool/LICENSE-APACHE",
    "share/doc/vmmpool/LICENSE-MIT",
}


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


class Install(unittest.TestCase):
    def test_destdir_stages_and_uninstall_takes_back_only_its_own(self):
        where = [f"DESTDIR={WORK}/staging area", "PREFIX=/opt/my pool"]
        staged = WORK / "staging area/opt/my pool"
        make("install", *where)
        make("install", *where)
        self.assertEqual(files_in(staged), FILES)

        (staged / "lib/libother.so").touch()
        make("uninstall", *where)
        make("uninstall", *where)
        self.assertEqual(files_in(staged), {"lib/libother.so"})
        self.assertEqual(list(staged.rglob("vmmpool*")), [])

    def test_a_tilde_is_the_home_folder(self):
        make("install", "PREFIX=~/local", HOME=WORK / "home")
        self.assertEqual(files_in(WORK / "home/local"), FILES)

    def test_no_installed_file_needs_cuda_or_the_checkout(self):
        for name in "bin/vmmpool", "lib/libvmmpool.so.1", "lib/libvmmpool_preload.so":
            dynamic = run("readelf", "-d", prefix() / name).stdout
            self.assertNotIn("libcuda", dynamic)
            self.assertNotIn(str(ROOT), dynamic)

    def test_the_c_example_builds_with_pkg_config(self):
        folder = example("c")
        run("cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "main.c", *flags(), cwd=folder)
        self.assertEqual(on_stand_in(folder / "a.out").stdout, "100 allocations, 64 MiB at the peak\n")
        self.assertIn("[libvmmpool.so.1]", run("readelf", "-d", folder / "a.out").stdout)

    def test_the_moved_command_finds_its_library_and_stand_in(self):
        trace = min((ROOT / "tests/traces").glob("*.gz"), key=lambda path: path.stat().st_size)
        self.assertIn("stand-in", run(prefix() / "bin/vmmpool", "replay", trace).stdout)

    def test_the_gem_has_the_same_licence_texts(self) -> None:
        # A gem holds only what lies in its own folder.
        for name in "LICENSE-APACHE", "LICENSE-MIT":
            self.assertEqual((ROOT / "ruby" / name).read_text(), (ROOT / name).read_text())

    def test_the_packages_know_the_version(self):
        version = run(prefix() / "bin/vmmpool", "--version").stdout.split()[-1]
        self.assertEqual(pkg_config("--modversion", "vmmpool"), [version])

        requests = {"": 1, "0.0.1": 1, f"{version} EXACT": 1, "0...99": 1, "99": 0, f"0...<{version}": 0}
        for number, (request, found) in enumerate(requests.items()):
            with self.subTest(request):
                folder = WORK / f"version-{number}"
                folder.mkdir()
                find = f"find_package(vmmpool {request} QUIET PATHS {prefix()} NO_DEFAULT_PATH)\n"
                (folder / "CMakeLists.txt").write_text(
                    "cmake_minimum_required(VERSION 3.19)\nproject(asks NONE)\n"
                    f'{find}{find}message(STATUS "found ${{vmmpool_FOUND}}")\n'
                )
                self.assertIn(f"found {found}\n", run("cmake", ".", cwd=folder).stdout)
