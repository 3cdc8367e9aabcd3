"""Requirements files, lists of releases, and the environments that uv builds."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from package_index import isolate_settings, serve_index, write_wheel
from packaging.version import Version

from leakhunt._internal.errors import UsageError
from leakhunt._internal.launch.interpreter import find_interpreter
from leakhunt._internal.options.requirements import read_requirements
from leakhunt._internal.workflows.bisection.bisect import scenario_digest
from leakhunt._internal.workflows.bisection.releases import list_releases
from leakhunt._internal.workflows.loading.environments import Uv, provide_environment, resolve


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    isolate_settings(monkeypatch, tmp_path)
    for version in ("0.9", "1.0", "1.2", "1.9rc1", "1.9", "1.10", "2.0"):
        write_wheel(tmp_path / "wheels", "lib", version, f"VERSION = {version!r}")
    write_wheel(tmp_path / "wheels", "lib", "1.5", tag="cp27-cp27m-win32")
    return tmp_path / "wheels"


def listing(options=(), package="lib", oldest="1"):
    uv = Uv(sys.executable, options)
    return list_releases(uv, package, sys.version_info[:3], Version(oldest), Version("1.10"))


def versions(found):
    return " ".join(str(each.version) for each in found[0])


@pytest.mark.parametrize("as_json", [True, False])
def test_releases_come_from_either_form_of_index(wheels, monkeypatch, as_json):
    with serve_index(wheels, yanked={"lib-1.2"}, as_json=as_json) as url:
        monkeypatch.setenv("UV_DEFAULT_INDEX", url)
        found = listing()
        with pytest.raises(UsageError, match=r"no release 1\.1\. The nearest: 0\.9, 1\.0, 1\.2"):
            listing(oldest="1.1")
        with pytest.raises(UsageError, match="There is no package other in http"):
            listing(package="other")
    assert versions(found) == "1.0 1.2 1.5 1.9rc1 1.9 1.10"
    assert [str(it.version) for it in found[0] if it.yank_reason is not None] == ["1.2"]
    assert [str(it.version) for it in found[0] if not it.is_compatible] == ["1.5"]


def test_pips_settings_serve_unless_uv_has_its_own(wheels, tmp_path, monkeypatch):
    with serve_index(wheels) as url:
        (tmp_path / "pip.conf").write_text(f"[install]\nindex_url = {url}\nextra-index-url = {url}")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
        assert {each.location for each in Uv(sys.executable).sources if not each.is_flat} == {url}
        assert resolve(Uv(sys.executable), ["lib<1"]) == ["lib==0.9"]
    monkeypatch.setenv("UV_DEFAULT_INDEX", str(wheels))
    assert [each.location for each in Uv(sys.executable).sources] == [str(wheels)]


def test_releases_come_from_a_folder_that_a_requirements_file_names(wheels, tmp_path):
    (tmp_path / "pins.txt").write_text("--no-index\n-f wheels\n")
    options = read_requirements([], [tmp_path / "pins.txt"]).options
    assert versions(listing(options)) == "1.0 1.2 1.5 1.9rc1 1.9 1.10"


def test_uv_is_asked_when_only_it_has_the_credentials(wheels, monkeypatch):
    with serve_index(wheels, yanked={"lib-1.2"}, login="me:swordfish") as url:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"private={url}")
        monkeypatch.setenv("UV_INDEX_PRIVATE_USERNAME", "me")
        monkeypatch.setenv("UV_INDEX_PRIVATE_PASSWORD", "swordfish")
        found = listing()
    assert versions(found) == "1.0 1.9 1.10"
    assert "401" in found[1][0]


@pytest.fixture
def uv_settings(wheels, tmp_path, monkeypatch):
    def write(text):
        monkeypatch.delenv("UV_NO_CONFIG")
        (tmp_path / "uv.toml").write_text(text)
        monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))

    return write


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("first-index", "1.0 1.3 1.10"),
        ("unsafe-first-match", "1.0 1.2 1.3 1.5 1.9rc1 1.9 1.10"),
        ("unsafe-best-match", "1.0 1.2 1.3 1.5 1.9rc1 1.9 1.10"),
    ],
)
def test_uvs_own_settings_say_which_of_two_indexes_count(
    wheels, tmp_path, uv_settings, strategy, expected
):
    for version in ("1.0", "1.3", "1.10"):
        write_wheel(tmp_path / "private", "lib", version)
    with serve_index(tmp_path / "private") as private, serve_index(wheels) as public:
        uv_settings(
            f'index-strategy = "{strategy}"\n'
            f'index = [{{url = "{private}"}}, {{url = "{public}", default = true}}]'
        )
        found = listing()
    assert versions(found) == expected
    assert ["installing: 1.2, 1.9. They" in note for note in found[1]] == [True] * (
        strategy == "first-index"
    )


def test_a_release_that_uvs_constraints_forbid_is_still_listed(wheels, uv_settings):
    with serve_index(wheels) as url:
        uv_settings(f'index-url = "{url}"\nconstraint-dependencies = ["lib!=1.2"]')
        found = listing()
    assert (versions(found), found[1]) == ("1.0 1.2 1.5 1.9rc1 1.9 1.10", [])


def test_a_flat_index_is_read_and_no_release_is_built(wheels, uv_settings):
    (wheels / "lib-1.4.tar.gz").write_text("Building this would fail.")
    with serve_index(wheels, as_json=False) as url:
        flat = url.replace("/simple", "/simple/lib/")
        uv_settings(f'index = [{{url = "{flat}", format = "flat", default = true}}]')
        found = listing()
    assert versions(found) == "1.0 1.2 1.4 1.9 1.10"
    assert "Only uv could read an index" in found[1][0]


def test_a_wrong_password_is_reported_and_not_quoted(wheels, monkeypatch):
    with serve_index(wheels, login="me:swordfish") as url:
        monkeypatch.setenv("UV_DEFAULT_INDEX", url.replace("//", "//token123:wrong@"))
        with pytest.raises(UsageError, match=r"Cannot list the releases of lib .*401") as raised:
            listing()
    assert "token123" not in str(raised.value)
    assert "wrong" not in str(raised.value)


def test_a_missing_uv_is_named_with_its_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "uv", None)
    with pytest.raises(UsageError, match="pip install uv"):
        Uv(sys.executable)


def test_an_environment_is_built_once_and_a_half_built_one_again(wheels):
    base = find_interpreter(None)
    uv = Uv(base.executable, ["--no-index", f"--find-links {wheels}"])
    pins = resolve(uv, ["lib"], preferred={"lib": "1.9"})

    def build_and_import(_=None):
        python = provide_environment(uv, base, pins)
        code = "import lib; print(lib.VERSION, lib.__file__)"
        return subprocess.check_output([python, "-c", code], text=True).split()

    with ThreadPoolExecutor(4) as builders:
        ((version, file),) = set(map(tuple, builders.map(build_and_import, range(4))))
    assert version == "1.9"
    os.remove(file)
    (provide_environment(uv, base, pins).parents[1] / "leakhunt-finished").unlink()
    assert build_and_import() == [version, file]
    for each in wheels.iterdir():
        each.unlink()
    assert build_and_import() == [version, file]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_package_is_taken_out_of_requirements_files(tmp_path, encoding):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/limits.txt").write_text("my.lib<2\nsix<2\n")
    (tmp_path / "more/base.txt").write_text("--constraint=limits.txt\nMY_LIB @ file:///a.whl\n-e .")
    text = """My-Lib[fast, gpu] == 1.0 ; python_version > '3' \\
        --hash=sha256:00 \\
        --hash=sha256:11
        # via app \\
    my-lib-stubs==2.0 --hash=sha256:22  # kept
    -r more/base.txt
    --extra-index-url ${INDEX}
    """
    (tmp_path / "pins.txt").write_text(text, encoding, newline="\r\n")
    found = read_requirements(["my_lib>1", "attrs"], [tmp_path / "pins.txt"])
    assert found.take_out("my-lib") == {"fast", "gpu"}
    assert found.wanted == ["attrs", "my-lib-stubs==2.0", "-e ."]
    assert found.constraints == ["six<2"]
    assert found.options == ["--extra-index-url ${INDEX}"]


def test_a_scenarios_digest_covers_what_it_imports_and_no_more(tmp_path):
    (tmp_path / "app").mkdir()
    sources = {
        "scenario.py": "import os, helper",
        "helper.py": "from app.model import (\nrun)",
        "app/model.py": "",
        "unrelated.py": "",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    for name, source in sources.items():
        before = scenario_digest(str(tmp_path / "scenario.py"), {})
        (tmp_path / name).write_text(f"{source}\nx = 1")
        is_same = scenario_digest(str(tmp_path / "scenario.py"), {}) == before
        assert is_same == (name == "unrelated.py")
