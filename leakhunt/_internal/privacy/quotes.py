"""Marks text that the workload wrote, which leakhunt cannot vouch for, wherever it is shared."""

from ..model.recording import Failure

QUOTE_NOTICE = "Quoted from the workload. It may hold private data: read it before you share it."


def quoted_lines(failure: Failure) -> list[str]:
    """Put the notice above a failure's text, so that copying the text copies the notice."""
    return [f"[{QUOTE_NOTICE}]", *(failure.details or failure.message).rstrip().splitlines()]


def marked_as_quoting(sentence: str) -> str:
    """Mark a sentence that ends with the workload's own words."""
    return f"{sentence} [{QUOTE_NOTICE}]"
