"""serving.properties, read as DJL Serving reads it."""

import pytest

from leakhunt._internal.errors import UsageError
from leakhunt._internal.workflows.loading.djl import read_model


@pytest.fixture
def read(tmp_path):
    def run(content, files=("model.py",), **environment):
        for name in files:
            (tmp_path / name).touch()
        if content is not None:
            (tmp_path / "serving.properties").write_bytes(content)
        return read_model(tmp_path, environment)

    return run


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_java_syntax(read, newline):
    lines = [
        b"\xef\xbb\xbfoption.handler : serve ",
        b"! a comment \\",
        b"  batch_size 8",
        b"option.labels=a,\\",
        b"    b # kept",
        b"option.a\\=b=caf\\u00e9 caf\xe9",
        b"option.twice=1",
        b"option.twice=2",
    ]
    settings, _ = read(newline.join(lines))
    assert (settings.handler, settings.batch_size) == ("serve", 8)
    assert settings.properties["labels"] == "a,b # kept"
    assert settings.properties["a=b"] == "café café"
    assert settings.properties["twice"] == "2"


def test_the_file_is_optional(read):
    settings, variables = read(None)
    assert settings[1:] == (["model.py"], "handle", False, 1, {}, {})
    assert variables == {}


def test_the_environment_gives_defaults(read):
    settings, variables = read(
        b"option.dtype=fp32\noption.env=A=1, B = x=y\nmax_dynamic_batch_size=3",
        OPTION_DTYPE="fp16",
        OPTION_ASYNC_MODE="True",
        OPTION_ENTRYPOINT="my.handlers",
    )
    assert (settings.entry_points, settings.is_async) == (["my.handlers"], True)
    assert (settings.properties["dtype"], settings.properties["batch_size"]) == ("fp32", "3")
    assert "env" not in settings.properties
    assert variables == {"A": "1", "B": "x=y"}


def test_a_built_in_handler_comes_after_the_models_own(read):
    settings, _ = read(b"option.model_id=bert")
    assert settings.entry_points == ["model.py", "djl_python.huggingface"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"engine=OnnxRuntime", "engine=OnnxRuntime.*leakhunt run"),
        (b"option.mpi_mode=true", "MPI"),
        (b"option.rolling_batch=vllm", "rolling_batch"),
        (b"a=b\\\r\n c\r\n\r\nbatch_size=four", ":4: batch_size is 'four'"),
        (b"#\nengine=python", ":2: DJL has no engine 'python'. Write engine=Python"),
        (b"option.entrypoint=mine.py", ":1: DJL would pass over .* Write option.entryPoint"),
        (b"Batch-Size=4", "Write batch_size"),
        (b"OPTION_HANDLER=serve", "Write option.handler"),
        (b"Option.dtype=fp16", "Write option.dtype"),
        (b"batch_size=0", "Give 1 to 1000"),
        (b"option.entryPoint=lost.py", "'lost.py'"),
        (b"option.entryPoint=https://models.invalid/model.py", "downloads no code"),
        (b"#\noption.path=C:\\users", r":2: \\users is not a Unicode escape"),
        ("engine=Python".encode("utf-16"), "UTF-16"),
        (b"engine=Python", "has no model.py"),
    ],
)
def test_what_cannot_be_served_is_refused(read, content, complaint):
    with pytest.raises(UsageError, match=complaint):
        read(content, files=())
