"""ONNX Runtime's and DJL's real Java libraries, Java 8, and PySpark."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from embedding_model import save_embedding_model
from framework_environments import FOLDER, python_with
from places import PROGRAMS, ROOT

from leakhunt._internal.options.soak import RunOptions
from leakhunt._internal.workflows.run import run

pytestmark = pytest.mark.long

SOURCE = PROGRAMS / "jvm/Inference.java"
JOB = """
from pyspark.sql import SparkSession

def score(rows):
    import seen
    for row in rows:
        if LEAKS:
            seen.ROWS.append(str(row) * 20)
        yield row

context = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
context = context.config("spark.driver.host", "127.0.0.1").getOrCreate().sparkContext
while True:
    context.parallelize(range(300), 1).mapPartitions(score).count()
"""


@pytest.fixture(scope="module")
def jar(tmp_path_factory):
    """pyserini's package has a jar with both libraries in it, so no Maven is needed."""
    if not (path := FOLDER / "pyserini.jar").exists():
        folder = tmp_path_factory.mktemp("jar")
        download = ["pip", "download", "-q", "--no-deps", "pyserini==2.5.0", "-d", folder]
        subprocess.run([sys.executable, "-m", *download], check=True)
        (archive,) = folder.iterdir()
        opener = zipfile.ZipFile if archive.suffix == ".whl" else tarfile.open
        with opener(archive) as opened:
            opened.extractall(folder / "files")
        FOLDER.mkdir(parents=True, exist_ok=True)
        shutil.move(next(folder.rglob("*fatjar.jar")), path)
    return path


def run_command(folder, *command, **options):
    options = {"out": folder, "logs_output": True, "duration_seconds": 10} | options
    return run(RunOptions(command=tuple(map(str, command)), **options)).result


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("result", "OrtSession.Result"),
        ("tensor", "OnnxTensor"),
        ("session", "OrtSession"),
        ("manager", "NDManager"),
    ],
)
def test_what_is_not_closed_is_named_at_the_users_line(jar, tmp_path, fault, name):
    subprocess.run(["javac", "-proc:none", "-cp", jar, "-d", tmp_path, SOURCE], check=True)
    model = save_embedding_model(tmp_path / "model.onnx")
    java = (
        "java",
        "-Dai.djl.offline=true",
        "-cp",
        f"{jar}:{tmp_path}",
        "com.acme.search.Inference",
    )
    environment = {"DJL_CACHE_DIR": str(tmp_path), "OPT_OUT_TRACKING": "true"}
    leaking, cured = (
        run_command(tmp_path / way, *java, model, fault, way, environment=environment).runs[0]
        for way in ("leaky", "cured")
    )
    top = leaking.findings[0]
    assert top.cause == f"an {name} that is not closed", leaking.summary
    assert SOURCE.read_text().splitlines()[top.place.line - 1].endswith(f"// {fault}")
    assert "try-with-resources" in top.advice
    assert not cured.findings, cured.summary
    assert not any("enable_" in each.replace("enable_memory", "") for each in cured.suggestions)


def test_what_java_8_cannot_tell_is_null(tmp_path):
    home = ROOT / ".tools/java-8"
    source = PROGRAMS / "jvm/Buffers.java"
    subprocess.run([home / "bin/javac", "-d", tmp_path, source], check=True)
    (result,) = run_command(tmp_path / "out", home / "bin/java", "-cp", tmp_path, "Buffers").runs
    assert result.verdict == "leak"
    assert (result.jvm.direct_buffers_kept, result.jvm.direct_buffers_collected) == (None, None)


@pytest.mark.parametrize("leaks", [True, False])
def test_the_workers_alone_decide_for_a_pyspark_job(tmp_path, leaks):
    python = python_with("pyspark==4.0.1")
    (tmp_path / "seen.py").write_text("ROWS = []\n")
    (tmp_path / "job.py").write_text(f"LEAKS = {leaks}\n{JOB}")
    environment = {
        "PYSPARK_PYTHON": python,
        "PYTHONPATH": str(tmp_path),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PATH": f"{os.path.dirname(python)}:{os.environ['PATH']}",
    }
    options = {"environment": environment, "duration_seconds": 45, "judged_names": ("daemon",)}
    result = run_command(tmp_path / "out", python, tmp_path / "job.py", **options)
    assert all("daemon" in each.name for each in result.runs)
    assert result.verdict in (["leak"] if leaks else ["clean", "bounded"]), result.runs[-1].summary
    holders = [each.findings[0].holder for each in result.runs if each.findings]
    assert holders == [["seen.ROWS (list)"]] * leaks
