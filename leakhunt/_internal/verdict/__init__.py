"""Verdicts, as pure functions of what was recorded. The rules meet the runtimes here."""
