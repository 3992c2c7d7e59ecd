"""Points the real cupy wheel at the stand-in runtime, in this process alone."""

import ctypes
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

from strata_tiers.transfer.native import NATIVE_DIRECTORY

HERE = Path(__file__).parent
BUILD = HERE.parents[2] / "build" / "cuda-standin"
LAZY, RANDOM = 0, 1
NO_LIMIT = 2**64 - 1  # For standin_pin_at_most.
# The kernel flavour of the address sanitizer has no runtime: it calls the checks in accesses.cpp.
CHECKED = (
    "-fsanitize=alignment,kernel-address", "-fno-sanitize-recover=alignment", "-fno-strict-aliasing", "-Wl,-Bsymbolic",
    "--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0", "--param=asan-globals=0",
)  # fmt: skip


def _compiled(source, *flags, suffix=".so"):
    sources = [*HERE.glob("*.h"), *HERE.glob("*.cpp"), *NATIVE_DIRECTORY.glob("*.cu"), *NATIVE_DIRECTORY.glob("*.h")]
    inputs = b"".join(path.read_bytes() for path in (Path(__file__), *sorted(sources)))
    library = BUILD / f"{source.stem}-{hashlib.sha256(inputs).hexdigest()[:12]}{suffix}"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        scratch = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", "-std=c++20", "-O2", "-shared", "-fPIC", *flags, "-o", scratch, source], check=True)
        scratch.replace(library)
    return library


def install():
    """Call before cupy is imported. Returns the library, which has the `standin_*` controls."""
    assert "cupy" not in sys.modules
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    # With this soname, cupy's own dlopen of the driver finds the stand-in.
    runtime = ctypes.CDLL(str(_compiled(HERE / "runtime.cpp", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic")))
    accesses = _compiled(HERE / "accesses.cpp", "-c", suffix=".o")  # Apart, so that the checks are not checked.
    twins = _compiled(HERE / "twins.cpp", f"-I{NATIVE_DIRECTORY}", *CHECKED, accesses)
    runtime.standin_pin_at_most.argtypes = [ctypes.c_size_t]
    runtime.standin_count.restype = runtime.standin_registered_bytes.restype = ctypes.c_size_t
    assert runtime.standin_load_twins(bytes(twins)) == 0

    # cupy 14.3 takes its function pointers from the Cython capsules of cuda-bindings.
    from cuda.bindings import cydriver, cyruntime

    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    set_pointer = signature(("PyCapsule_SetPointer", ctypes.pythonapi))
    for module in (cyruntime, cydriver):
        for name, capsule in module.__pyx_capi__.items():
            if re.match(r"cu(da)?[A-Z]", name):
                set_pointer(capsule, ctypes.cast(getattr(runtime, name, runtime.standin_unsupported), ctypes.c_void_p))
    return runtime
