"""Wrong input gets one clear message and exit 2, and nothing is written or overwritten."""

import subprocess

import pytest

GOOD = "def step(state, i): pass"


def assert_refused(done, *words):
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("Error:") == 1
    assert "Traceback" not in done.stderr
    for word in words:
        assert word in done.stderr


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def step(state, i)\n    pass", ["line 2", "syntax error"]),
        ("def run(): pass", ["no `step`"]),
        ("def preprocess(state, i): pass", ["`infer` and `postprocess`"]),
        ("def step(i): pass", ["step(state, i)"]),
        ("def step(state, i): yield", ["generator"]),
        ("step = 3", ["not a function"]),
    ],
)
def test_a_scenario_that_breaks_the_contract(cli, write_scenario, tmp_path, source, words):
    assert_refused(cli("soak", write_scenario(source), "--out", "run"), *words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("soak absent.py", ["absent.py does not exist"]),
        ("soak absent.module", ["neither a file nor a module"]),
        ("soak scenario.py --allocator jemaloc", ["Did you mean jemalloc?"]),
        ("soak scenario.py --allocator ./absent.so", ["does not exist"]),
        ("soak scenario.py --duration 10", ["--duration", "10m"]),
        ("soak scenario.py --iterations 0", ["--iterations"]),
        ("soak scenario.py --iterations 10 --duration 1s", ["not both"]),
        ("soak scenario.py --iterations 10 --warmup 10", ["--warmup"]),
        ("soak scenario.py --threads 0", ["--threads"]),
        ("soak scenario.py --env TOKEN", ["NAME=VALUE"]),
        ("soak scenario.py --python /absent/python", ["no interpreter"]),
        ("soak scenario.py --python /bin/true", ["did not answer as a Python"]),
        ("soak scenario.py --out scenario.py/run", ["Cannot create"]),
        ("gate scenario.py --max-leak lots", ["--max-leak", "64B"]),
        ("gate scenario.py --max-peak 2G", ["2GB or 2GiB"]),
        ("gate scenario.py --junit .", ["is a folder"]),
        ("report absent", ["does not exist"]),
        ("allocators install jemaloc", ["Did you mean jemalloc?"]),
    ],
)
def test_wrong_options(cli, write_scenario, tmp_path, arguments, words):
    write_scenario(GOOD)
    assert_refused(cli(*arguments.split()), *words)
    assert [path.name for path in tmp_path.iterdir()] == ["scenario.py"]


def test_a_run_is_never_overwritten(cli, write_scenario, tmp_path):
    command = ("soak", write_scenario(GOOD), "--iterations", 100, "--out", "run")
    assert cli(*command).returncode == 0
    before = {path: path.read_bytes() for path in tmp_path.glob("run/**/*.*")}
    assert_refused(cli(*command), "already holds a run")
    assert {path: path.read_bytes() for path in tmp_path.glob("run/**/*.*")} == before


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("int unrelated(void) { return 0; }", "did not take over"),
        (
            "void *__libc_malloc(unsigned long);\n"
            "void *malloc(unsigned long n) { return __libc_malloc(n); }",
            "leaves aligned_alloc",
        ),
    ],
)
def test_a_library_that_does_not_take_over(cli, write_scenario, tmp_path, source, complaint):
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "half.so"]
    subprocess.run(compiler, input=source, text=True, check=True)
    arguments = ("--allocator", "system", "--allocator", "./half.so", "--out", "run")
    assert_refused(cli("soak", write_scenario(GOOD), *arguments), complaint)
    assert not (tmp_path / "run").exists()
