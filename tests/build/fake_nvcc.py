"""An nvcc that takes no time, and does what the source tells it to."""

import sys
from pathlib import Path

from torch_cutlass_tune.build import nvcc_toolchain
from torch_cutlass_tune.build.source import Source

SCRIPT = """\
#!{python} -I
import os, pathlib, re, sys, time
if "--version" in sys.argv:
    sys.exit(print("Cuda compilation tools, V{release}"))
def note(event):
    with open({log!r}, "a") as log:
        print(event, os.getpid(), file=log)
note("start")
exec("\\n".join(re.findall(r"^//: (.*)", pathlib.Path("kernel.cu").read_text(), re.M)))
pathlib.Path("kernel.so").write_text("a library from {release}")
note("end")
"""


class FakeNvcc:
    def __init__(self, directory, monkeypatch):
        self.directory, self.monkeypatch = directory, monkeypatch
        self.log = directory / "nvcc.log"
        self.log.touch()
        self.set_driver(None)
        monkeypatch.setenv("NVCC_CCBIN", sys.executable)
        self.use("13.0.1")

    def install(self, release):
        path = self.directory / release / "bin" / "nvcc"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(SCRIPT.format(python=sys.executable, release=release, log=str(self.log)))
        path.chmod(0o700)
        return path

    def use(self, release):
        """Makes this the machine's only nvcc. With None, it has none."""
        path = self.install(release) if release else self.directory / "gone"
        self.monkeypatch.setenv("CUDACXX", str(path))
        nvcc_toolchain.find_nvcc.cache_clear()

    def set_driver(self, release):
        self.monkeypatch.setattr(nvcc_toolchain, "driver_release", lambda: release)
        nvcc_toolchain.find_nvcc.cache_clear()

    def events(self):
        return [line.split()[0] for line in self.log.read_text().splitlines()]


def source_that(action="pass", name="tiny"):
    return Source(name, f"// {name}\n//: {action}\n", "sm_90a", Path(), "nvcc")
