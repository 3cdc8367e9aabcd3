"""What `make dist` builds, installed as a user would install it."""

import json
import platform
import subprocess
import sys
import tarfile

import toolchains
from elftools.elf.elffile import ELFFile
from places import ROOT


def test_the_wheel_is_manylinux_and_needs_no_compiler(tmp_path, write_scenario):
    def run(*command, **options):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False, **options)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    run("make", "-C", ROOT, "dist", f"DIST={tmp_path}/dist")
    (wheel,), (sdist,) = tmp_path.glob("dist/*.whl"), tmp_path.glob("dist/*.tar.gz")
    assert wheel.name.endswith(f"-py3-none-manylinux_2_28_{platform.machine()}.whl")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".pyc"))]

    uv, environment = (sys.executable, "-m", "uv"), tmp_path / "an env é"
    run(*uv, "venv", "--python", sys.executable, environment)
    run(*uv, "pip", "install", "--only-binary", ":all:", "--python", environment, wheel)
    (probe,) = environment.rglob("libleakhunt-probe.so")
    with probe.open("rb") as file:
        tags = {tag["d_tag"] for tag in ELFFile(file).get_section_by_name(".dynamic").iter_tags()}
    assert not tags & {"DT_RPATH", "DT_RUNPATH"}

    def first_run(*arguments):
        bare = {"PATH": str(environment / "bin"), "HOME": str(tmp_path)}
        return json.loads(run("leakhunt", *arguments, env=bare))["runs"][0]

    scenario = write_scenario("def step(state, i):\n    faults.allocate(64, 0)")
    soaked = first_run("soak", scenario, "--iterations", "1000", "--out", "run", "--json")
    assert soaked["findings"][0]["place"]["line"] == 3
    assert "faults.allocate(64, 0)" in (tmp_path / "run/report.html").read_text()

    flags = ["-g", "-pthread", *toolchains.flags_to_start_under("2.28")]
    run(toolchains.compiler("gcc"), *flags, "-o", "ticking", ROOT / "tests/programs/ticking.c")
    on_old_glibc = first_run(
        "run", "--duration", "3s", "--out", "old", "--json", "--", "./ticking", "72"
    )
    (recording,) = tmp_path.glob("old/processes/*/recording.json")
    assert json.loads(recording.read_text())["allocator_library"].endswith("/libc-2.28.so")
    assert on_old_glibc["findings"][0]["stack"][-1]["library"] == "ticking"
