"""The check of the ABI passes on the installed files, and fails on each sort of change."""

import shutil
import sys
import unittest

from installed import ROOT, WORK, prefix, run


class Record(unittest.TestCase):
    def setUp(self):
        self.record = shutil.copyfile(ROOT / "tools/abi/record.txt", WORK / "record.txt")
        self.header = shutil.copyfile(prefix() / "include/vmmpool.h", WORK / "changed.h")
        self.libraries = [prefix() / "lib/libvmmpool.so.1", prefix() / "lib/libvmmpool_preload.so"]

    def check(self, *options, status):
        files = [self.record, self.header, *self.libraries]
        return run(sys.executable, ROOT / "tools/abi/record.py", *options, *files, status=status).stderr

    def change(self, old, new):
        text = self.header.read_text()
        self.assertIn(old, text)
        self.header.write_text(text.replace(old, new))

    def test_the_installed_files_match(self):
        self.check(status=0)

    def test_a_break_cannot_be_recorded(self):
        for old, new, named in (
            ("POOL_ERROR_DRIVER 5", "POOL_ERROR_DRIVER 55", "POOL_ERROR_DRIVER 5"),
            ("uint64_t hits;", "uint64_t extra; uint64_t hits;", "pool_stats_t.hits"),
            ("int32_t device;", "uint32_t device;", "pool_options_t.device"),
            ("typedef int32_t pool_status;", "typedef int64_t pool_status;", "pool_status"),
            ("size_t keep_bytes)", "int keep_bytes)", "pool_trim"),
        ):
            with self.subTest(new):
                self.setUp()
                self.change(old, new)
                self.assertRegex(self.check("--update", status=1), f"(?s)would break.*{named}")

    def test_a_lost_symbol_is_a_break(self):
        self.libraries.pop()
        self.assertRegex(self.check(status=1), "(?s)would break.*cudaMalloc")

    def test_an_addition_must_be_recorded(self):
        self.change("} pool_stats_t;", "uint64_t extra; } pool_stats_t;")
        self.assertIn("make abi", self.check(status=1))
        self.check("--update", status=0)
        self.check(status=0)
