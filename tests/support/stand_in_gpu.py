"""Builds the stand-in for NVIDIA's driver, which the real nvidia-ml-py then loads."""

import shutil
import subprocess

from places import PROGRAMS

SOURCE = PROGRAMS / "stand_in_gpu.c"
LOAD_CUDA = 'import ctypes; cuda = ctypes.CDLL("libcuda.so.1")'


def install_driver(folder, fault=""):
    """The environment of a machine that has it."""
    folder = folder / "driver"
    folder.mkdir()
    cuda = folder / "libcuda.so.1"
    flags = [
        "-Wall",
        "-Wextra",
        "-Werror",
        "-shared",
        "-fPIC",
        *["-DOLD_DRIVER"] * (fault == "old"),
    ]
    subprocess.run(["cc", *flags, SOURCE, "-o", cuda, "-ldl"], check=True)
    shutil.copy(cuda, folder / "libnvidia-ml.so.1")
    return {
        "LD_LIBRARY_PATH": str(folder),
        "STAND_IN_GPU_TABLE": str(folder / "table"),
        "STAND_IN_GPU_FAULT": fault,
    }
