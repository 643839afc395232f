"""``cutlass-tune doctor``."""

import json
from collections.abc import Iterator

import torch
import typer

from .. import lowering, store
from ..build import cache, machine, nvcc, pool
from ..build.nvcc_toolchain import driver_release, find_nvcc
from ..build.packages import cutlass_headers
from ..build.source import BuildError, Source
from ..build.toolchain import find_toolchain
from ..core.problem import REFERENCE_GPUS, Gpu
from ..core.settings import Search, Settings
from ..kernels import FAMILIES
from ..search import generator
from ..system import devices
from ..system.files import why_unwritable
from . import arguments

_PROBE = "#include <cutlass/cutlass.h>\n#include <cuda/std/cstdint>\n"

Finding = tuple[bool, str]
"""Whether the thing is in order, and what it is or else the remedy."""


def doctor(as_json: arguments.Json = False) -> None:
    """Show what tuning needs on this machine, and the remedy for each thing that is missing."""
    settings = arguments.settings()
    gpu = devices.gpu_of(torch.device("cuda", 0))
    findings = {
        "GPU": _gpu(gpu),
        "driver": _driver(),
        "torch": _torch(),
        "headers": _headers(),
        "NVRTC": _nvrtc(),
        "nvcc": _nvcc(gpu),
        "cache": _cache(settings),
    }
    if as_json:
        checks = {name: {"ok": ok, "text": text} for name, (ok, text) in findings.items()}
        typer.echo(
            json.dumps({"checks": checks, "verdicts": [*_verdicts(gpu, settings)]}, indent=1)
        )
        return
    for name, (is_fine, text) in findings.items():
        typer.echo(f"{name:<9}{'ok' if is_fine else 'MISSING':<9}{text}")
    typer.echo("\n".join(["", *_verdicts(gpu, settings)]))


def _gpu(gpu: Gpu | str) -> Finding:
    if isinstance(gpu, str):
        return False, (
            f"{gpu}: see the driver and torch below, CUDA_VISIBLE_DEVICES, and whether a container "
            "was given the GPU"
        )
    text = f"{gpu.name}, {gpu.arch}, {gpu.sms} SMs"
    if generator.gpu_refusal(gpu, Search()):
        return False, f"{text}: use a GPU of {', '.join(REFERENCE_GPUS)}"
    return True, text


def _driver() -> Finding:
    release = driver_release()
    if release is None:
        return False, "libcuda.so.1 cannot be loaded: install NVIDIA's driver"
    text = f"for CUDA {release[0]}.{release[1]}"
    needed = int((torch.version.cuda or "12").partition(".")[0])
    if release[0] < needed:
        return False, f"{text}: upgrade it to CUDA {needed}, or install a torch that fits it"
    return True, text


def _torch() -> Finding:
    if torch.version.cuda is None:
        return False, f"{torch.__version__} has no CUDA: install a CUDA build of torch"
    if fault := lowering.install():
        return False, fault
    return True, f"{torch.__version__}, for CUDA {torch.version.cuda}"


def _headers() -> Finding:
    try:
        return True, cutlass_headers().version
    except BuildError as error:
        return False, str(error)


def _nvrtc() -> Finding:
    found = find_toolchain()
    return (False, found) if isinstance(found, str) else (True, "{}.{}".format(*found.nvrtc))


def _nvcc(gpu: Gpu | str) -> Finding:
    found = find_nvcc(None if isinstance(gpu, str) else gpu.arch)
    if isinstance(found, str):
        return False, found
    try:
        nvcc.compile_source(Source("a test", _PROBE, "sm_80", found.headers.cutlass, "nvcc"), found)
    except BuildError as error:
        return False, f"{found.path} cannot build; mend it or name another in CUDACXX: {error}"
    jobs = machine.parallel_jobs(nvcc.JOB_BYTES)
    major, minor = found.release
    return True, f"{major}.{minor} at {found.path}, with {found.host_compiler}, {jobs} jobs at once"


def _cache(settings: Settings) -> Finding:
    directory = settings.cache_dir
    if fault := store.why_unreadable(directory):
        return False, fault
    kernels = sum(path.suffix in (".cubin", ".so") for path in directory.glob("binaries/*"))
    decisions = len(list(directory.glob("decisions/*/*.json")))
    rejected = sum(cache.rejection(path) is not None for path in directory.glob("binaries/*.json"))
    text = f"{directory}, with {kernels} kernels, {rejected} rejected, and {decisions} decisions"
    if (fault := why_unwritable(directory)) is None:
        return True, text
    if kernels or decisions:
        return True, f"{text}; it is read-only, so these are used and nothing new is kept"
    return False, fault


def _verdicts(gpu: Gpu | str, settings: Settings) -> Iterator[str]:
    if isinstance(gpu, str):
        yield "Nothing can be tuned without a GPU. `cutlass-tune build` needs none."
        return
    racing = generator.families(gpu, settings.search)
    for family in FAMILIES.values():
        if generator.gpu_refusal(gpu, Search(families=(family.name,))):
            state = "does not run on this GPU"
        elif isinstance(pool.toolchain_for(family.compiler, gpu.arch), str):
            state = f"cannot be built without {family.compiler}"
        else:
            state = "is in use" if family in racing else "can be added to cutlass_tune_families"
        yield f"The {family.name} family {state}."
