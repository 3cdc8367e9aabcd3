import os
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).with_name("native")
# Bound at once, since the loader needs more stack for a first call than the small ones have.
FLAGS = ["-O2", "-g", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-pthread", "-Wl,-z,now"]
KEEP_FRAMES = "-fno-optimize-sibling-calls"
PLUGIN_COPIES = 20


def build_library(output, *arguments, compiler="cc"):
    command = [compiler, *FLAGS, "-shared", "-fPIC", *arguments, "-o", output]
    subprocess.run(command, cwd=SOURCES, check=True)


def build_hazards(folder):
    sources = sorted(SOURCES.glob("*.cpp"))
    build_library(folder / "libhazards.so", KEEP_FRAMES, "-std=c++17", *sources, compiler="c++")
    build_library(folder / "libearly.so", "early.c")
    for name, frame_bytes, waits in (("first", 16, 0), ("second", 96, 1)):
        defines = [f"-DLEAK_NAME=leak_in_{name}_plugin", f"-DFRAME_BYTES={frame_bytes}"]
        defines.append(f"-DWAITS_FOR_A_THREAD={waits}")
        build_library(folder / f"lib{name}-0.so", KEEP_FRAMES, *defines, "plugin.c")
    for copy in range(1, PLUGIN_COPIES):
        shutil.copy(folder / "libfirst-0.so", folder / f"libfirst-{copy}.so")


@pytest.fixture(scope="session")
def hazard_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hazards")
    build_hazards(folder)
    return folder


@pytest.fixture(scope="session")
def java_home(hazard_folder):
    """Builds Hazards.java and its JNI library too."""
    javac = shutil.which("javac")
    assert javac, "These tests need a JDK. Run: make test-tools"
    home = Path(os.path.realpath(javac)).parents[1]
    includes = [f"-I{home}/include", f"-I{home}/include/linux"]
    hazards = hazard_folder / "libhazards.so"
    build_library(hazard_folder / "libjni.so", *includes, "jni.c", "-Wl,--no-as-needed", hazards)
    quickly = ["-J-XX:TieredStopAtLevel=1", "-J-XX:+UseSerialGC"]
    subprocess.run([javac, *quickly, "-d", hazard_folder, SOURCES / "Hazards.java"], check=True)
    return home
