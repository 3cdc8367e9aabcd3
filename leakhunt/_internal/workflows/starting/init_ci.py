"""Writes the CI job that gates a plan, for the service that the repository uses."""

import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ..loading.environments import without_credentials
from ..loading.sources import read_source

_DISTRIBUTION = "leakhunt-profiler"
_SOURCE = "LEAKHUNT_SOURCE"
_GITLAB_FILE = ".gitlab-ci.yml"
_GITHUB = """name: Leaks
on: pull_request

permissions:
  contents: read

jobs:
  leaks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      LEAKHUNT_SOURCE: {source}
    steps:
      - uses: actions/checkout@v4{lfs}
      - uses: actions/setup-python@v5
        with:
          python-version: "{python}"
      - name: Install
        run: |
          {install}
      - name: Gate
        run: |
          {gate}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: leakhunt
          path: {results}
"""
_GITLAB = """leaks:
  image: python:{python} # not slim or alpine: installing needs a C compiler and glibc
  timeout: 30m{variables}
  before_script:
    - |
      {install}
  script:
    - |
      {gate}
  artifacts:
    when: always
    paths:
      - {results}
    reports:
      junit: {junit}
"""


class Job(NamedTuple):
    path: Path
    text: str
    advice: list[str]


def _git(folder: Path, *arguments: str) -> str:
    """Return git's output, or nothing if git is missing or fails."""
    try:
        command = ["git", "-C", str(folder), *arguments]
        done = subprocess.run(command, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return os.fsdecode(done.stdout).strip()


def _source_of_clone(folder: Path) -> str | None:
    if not (folder / ".git").exists():
        return None
    remote = re.sub(r"^\w+@([^/:]+):", r"https://\1/", _git(folder, "remote", "get-url", "origin"))
    # The last commit that the remote has, since CI cannot fetch any other.
    commit = _git(folder, "merge-base", "HEAD", "origin/HEAD")
    return f"git+{remote}{'@' * bool(commit)}{commit}" if remote.startswith("https://") else None


def _own_source() -> str | None:
    """Return what pip needs to install this leakhunt in CI, or None if that is a local file."""
    try:
        installed = importlib.metadata.distribution(_DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        return None
    if not (recorded := installed.read_text("direct_url.json")):
        return f"{_DISTRIBUTION}=={installed.version}"
    origin = json.loads(recorded)
    url = urlsplit(origin["url"])
    if url.scheme == "file":
        source = _source_of_clone(Path(unquote(url.path)))
    elif vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    else:
        source = None if url.query else origin["url"]
    return source if not source or "://git@" in source else without_credentials(source)


def _uses_gitlab(root: Path) -> bool:
    if (root / _GITLAB_FILE).exists():
        return True
    if (root / ".github/workflows").is_dir():
        return False
    return "gitlab" in _git(root, "remote", "get-url", "origin").lower()


def _commands(plan: Path, installs: list[str] | None, folder: Path) -> tuple[list[str], str]:
    """Return the commands that install and the one that gates. leakhunt gets its own venv."""

    def within(command: str) -> str:
        return command if folder == Path() else f"(cd {shlex.quote(str(folder))} && {command})"

    install = [within(shlex.join(["pip", "install", *installs]))] if installs else []
    install += [
        "python -m venv /tmp/leakhunt",
        f'/tmp/leakhunt/bin/pip install "${{{_SOURCE}:?set it to where leakhunt comes from}}"',
    ]
    python = "" if installs is None else " --python python"
    gate = f"/tmp/leakhunt/bin/leakhunt gate {plan}{python} --out leaks --junit leaks/junit.xml"
    return install, within(gate)


def ci_job(plan: Path, installs: list[str] | None) -> Job:
    """Write the job. `installs` are pip's arguments, or None if the scenario declares its needs."""
    here = Path.cwd()
    root = next((each for each in (here, *here.parents) if (each / ".git").exists()), here)
    folder, source = here.relative_to(root), _own_source()
    install, gate = _commands(plan, installs, folder)
    fields = {
        "python": "{}.{}".format(*sys.version_info),
        "gate": gate,
        "results": json.dumps(f"{folder / 'leaks'}/"),
    }
    advice = []
    if not source:
        advice.append(
            "leakhunt was installed from a local path, which CI cannot reach. Set the repository's "
            f"CI variable {_SOURCE} to a Git URL or a wheel's, as pip takes it."
        )
    if _uses_gitlab(root):
        path = Path(_GITLAB_FILE)
        if (root / path).exists():
            path = Path(".gitlab/leaks.yml")
            advice.append(f"Add this to {_GITLAB_FILE}:\n  include:\n    - local: {path}")
        text = _GITLAB.format(
            variables=f"\n  variables:\n    {_SOURCE}: {json.dumps(source)}" if source else "",
            install="\n      ".join(install),
            junit=json.dumps(str(folder / "leaks/junit.xml")),
            **fields,
        )
    else:
        path = Path(".github/workflows/leaks.yml")
        has_lfs = "filter=lfs" in read_source(root / ".gitattributes")
        text = _GITHUB.format(
            source=json.dumps(source) if source else f"${{{{ vars.{_SOURCE} }}}}",
            lfs="\n        with:\n          lfs: true" * has_lfs,
            install="\n          ".join(install),
            **fields,
        )
    return Job(Path(os.path.relpath(root / path)), text, advice)
