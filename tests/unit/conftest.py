"""The tests in this folder start no process, which keeps them quick."""

import os
import subprocess

import pytest


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("This test starts a process, so it belongs under tests/process.")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setattr(os, "fork", refuse)
