"""Which growth is a part of another leak, and which is a finding of its own."""

import msgspec
import numpy as np
import pytest
from scripted import leak, record

from leakhunt._internal.judge.causes import find_causes
from leakhunt._internal.judge.shapes.series import Suspect
from leakhunt._internal.judge.shapes.trend import Shape, Trend
from leakhunt._internal.model.recording import Frame, Inspection


@pytest.mark.parametrize(
    ("inspection", "kinds"),
    [
        (Inspection(examined=6, pointed_at=6, types={"dict": 6}), ["thread"]),
        (Inspection(examined=6, pointed_at=6, types={"app.Job": 6}), ["thread", "python"]),
        (Inspection(examined=6, pointed_at=0, types={"dict": 6}), ["thread", "python"]),
        (
            Inspection(examined=6, reachable=6, types={"dict": 6}, holder=["app.JOBS (list)"]),
            ["thread", "python"],
        ),
    ],
    ids=["recycled", "of another type", "lost", "held"],
)
def test_a_few_objects_in_steps_beside_a_leak_of_threads(inspection, kinds):
    recording = record(6000, leak(6000, every=50), leak(6000, every=1000, start=69))
    threads = msgspec.structs.replace(recording.sites[0], kind="thread")
    objects = msgspec.structs.replace(recording.sites[1], kind="python", inspection=inspection)
    suspects = [
        Suspect("thread", Trend(Shape.GROWING, 0.02), np.ones(1), sites=(threads,)),
        Suspect("python", Trend(Shape.GROWING, 0.06, in_steps=True), np.ones(1), sites=(objects,)),
    ]
    assert [cause.kind for cause in find_causes(recording, suspects)] == kinds


@pytest.mark.parametrize(
    ("threads_shape", "bytes_per_thread", "kinds"),
    [
        (Shape.UNCLEAR, 1500, []),
        (Shape.UNCLEAR, 1 << 20, ["java"]),
        (Shape.LEVELLED, 1500, ["java"]),
        (Shape.GROWING, 1500, ["thread"]),
    ],
)
def test_objects_made_with_each_thread_are_as_sure_as_the_threads(
    threads_shape, bytes_per_thread, kinds
):
    recording = record(6000, leak(6000, every=50))
    line = (Frame("submit", "App.java", 7, own=True),)

    def suspect(kind, shape, rate):
        sites = (msgspec.structs.replace(recording.sites[0], kind=kind),)
        return Suspect(kind, Trend(shape, rate), np.ones(1), sites=sites, stack=line)

    suspects = [
        suspect("thread", threads_shape, 0.02),
        suspect("java", Shape.GROWING, 0.02 * bytes_per_thread),
    ]
    assert [cause.kind for cause in find_causes(recording, suspects)] == kinds
