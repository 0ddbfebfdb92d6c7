"""Compiles CUDA source for real GPUs. NVRTC needs neither a GPU nor a driver."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

from ruda.kernel.cuda.gpu import OPTIONS
from ruda.kernel.cuda.prelude import PRELUDE

ARCHITECTURES = ("sm_80", "sm_90")
BATCH = 50  # kernels to a program, which saves parsing the prelude for each
_IN_CUPY = "--device-as-default-execution-space"  # which CuPy adds, with the architecture


@functools.cache
def why_unavailable():
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError, OSError) as error:
        return f"NVRTC is missing; pip install cupy-cuda13x nvidia-cuda-nvrtc ({error!r:.100})"
    return None


def _complaint(bodies, architecture):
    from cupy.cuda import nvrtc

    parts = [
        f"#define kernel k{at}\nnamespace n{at} {{\n{body}\n}}\n#undef kernel\n"
        for at, body in enumerate(bodies)
    ]
    program = nvrtc.createProgram(PRELUDE + "".join(parts), "batch.cu", (), ())
    options = (*OPTIONS, f"-arch={architecture}", _IN_CUPY)
    try:
        nvrtc.compileProgram(program, options)
        code = nvrtc.getCUBIN(program)
        is_whole = all(f".text.k{at}\0".encode() in code for at in range(len(bodies)))
        return None if is_whole else f"{architecture}: a kernel is missing from the cubin"
    except nvrtc.NVRTCError:
        return f"{architecture}: {nvrtc.getProgramLog(program)}"
    finally:
        nvrtc.destroyProgram(program)


def ptx(body):
    """The instructions of one kernel, before they are fitted to a GPU."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(PRELUDE + body, "kernel.cu", (), ())
    nvrtc.compileProgram(program, (*OPTIONS, "-arch=compute_80", _IN_CUPY))
    return nvrtc.getPTX(program).decode()


def complaints(sources):
    """NVRTC's errors for whole sources, as ruda hands them to CuPy."""
    assert all(source.startswith(PRELUDE) for source in sources)
    bodies = [source.removeprefix(PRELUDE) for source in sources]
    batches = [bodies[start : start + BATCH] for start in range(0, len(bodies), BATCH)]
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
        jobs = [pool.submit(_complaint, batch, arch) for batch in batches for arch in ARCHITECTURES]
    return [job.result() for job in jobs if job.result()]
