"""Installs packages from conda-forge into a folder, with no conda on the machine."""

import argparse
import asyncio
import os
import shutil
from pathlib import Path

import rattler


async def _install(folder, specs, platform):
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(
        ["conda-forge"], specs, platforms=[platform, "noarch"], virtual_packages=system
    )
    await rattler.install(records, folder, platform=platform, show_progress=False)


def install(folder, specs, platform):
    """Leaves no folder behind if it fails, since make would take one for a finished install."""
    folder = Path(folder).absolute()
    platform = rattler.Platform(platform) if platform else rattler.Platform.current()
    try:
        asyncio.run(_install(folder, specs, platform))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--platform", help="such as linux-aarch64; this machine's by default")
    options = parser.parse_args()
    install(options.folder, options.specs, options.platform)
    os._exit(0)  # rattler's threads now and then crash an interpreter that shuts down
