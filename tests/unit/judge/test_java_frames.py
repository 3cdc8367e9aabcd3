"""The user's Java frames are told from those of dependencies."""

import pytest

from leakhunt._internal.model.recording import CodePlaces, History, Recording
from leakhunt._internal.runtimes.java_frames import java_frame
from leakhunt._internal.verdict.assembly import with_own_code

CALLED = [
    "com/acme/search/Ranker",
    "com/vendor/codec/Reader",
    "ai/onnxruntime/OrtSession",
    "Helper",
]


@pytest.mark.parametrize(
    ("main", "own"),
    [
        ("com/acme/app/Main", [True, False, False, True]),
        # These say nothing of who the user is.
        ("Main", [True, True, False, True]),
        ("org/springframework/boot/loader/JarLauncher", [True, True, False, True]),
    ],
)
def test_frames_of_other_organisations_are_not_the_users(main, own):
    methods = [(main, "main"), *((each, "run") for each in CALLED)]
    frames = [java_frame(f"L{name};", method, "Any.java", 1)[0] for name, method in methods]
    history = History(jvm_code_resident=[1])
    recording = Recording("system", 1, frames=frames, history=history, code=CodePlaces())
    assert [each.own for each in with_own_code(recording).frames[1:]] == own


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        ("[[F", "float[][]"),
        ("[Ljava/lang/String;", "java.lang.String[]"),
        ("La/B$$Lambda$7.0x1;", "a.B$$Lambda"),
    ],
)
def test_an_objects_class_is_written_as_in_source(signature, name):
    assert java_frame(signature, "", "", 0)[0].function == f"new {name}"
