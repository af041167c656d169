"""Which nvcc is chosen, and what it is told about this machine."""

import os
import shutil

import pytest

from handgrad_native import nvcc


@pytest.mark.parametrize(
    ("capability", "driver", "chosen"),
    [(86, 13000, "11"), (120, 13000, "13"), (120, 12080, "12"), (70, 13000, "11"), (200, 13000, "11")],
)
def test_the_first_nvcc_that_serves_the_gpu_and_its_driver(tmp_path, monkeypatch, capability, driver, chosen):
    toolkits = {"11": "sm_70 sm_86", "13": "sm_86 sm_120", "12": "sm_70 sm_86 sm_120"}
    for release, targets in toolkits.items():
        (tmp_path / release).mkdir()
        (tmp_path / release / "nvcc").write_text(f"#!/bin/sh\necho {targets}; echo release {release}.0")
        (tmp_path / release / "nvcc").chmod(0o755)
    for name in ("NVCC", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / release) for release in toolkits))
    monkeypatch.setattr(nvcc, "driver_version", lambda: driver)
    assert nvcc.locate_nvcc(capability) == str(tmp_path / chosen / "nvcc")


def test_a_new_glibc_does_not_declare_its_rsqrt_beside_cudas(tmp_path, monkeypatch):
    """The header adds to this machine's math.h what glibc 2.43 has there."""
    declaration = '#if __GLIBC_USE(IEC_60559_FUNCS_EXT)\nextern "C" double rsqrt(double) noexcept(true);\n#endif\n'
    (tmp_path / "math.h").write_text(f"#include_next <math.h>\n{declaration}")
    monkeypatch.setenv("CXX", "ccache g++")
    monkeypatch.setenv("HANDGRAD_CACHE", str(tmp_path))
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", f"-include {tmp_path}/math.h")
    source = "__global__ void kernel(float* x) { *x = rsqrtf(*x); }"
    monkeypatch.setattr(nvcc.platform, "libc_ver", lambda: ("glibc", "2.36"))
    assert nvcc.host_flags() == ["-ccbin", shutil.which("g++")]
    with pytest.raises(nvcc.BuildError, match="rsqrt"):
        nvcc.build_cubin(source, "fp32", 80)
    monkeypatch.setattr(nvcc.platform, "libc_ver", lambda: ("glibc", "2.43"))
    assert nvcc.build_cubin(source, "fp32", 80).stat().st_size
