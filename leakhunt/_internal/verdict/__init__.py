"""Gives verdicts as pure functions of a recording, by handing the runtimes to the judge."""
