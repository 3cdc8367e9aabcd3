"""A command's tree as lines of plain text, for formats that have only a place for comments."""

from leakhunt.record._result import Result
from leakhunt.report._command_text import command_facts, process_table


def tree_lines(result: Result, allocator: str) -> list[str]:
    """None for a scenario."""
    lines = []
    for command in result.commands:
        if command.allocator == allocator:
            table = process_table(result, allocator)
            lines.append(f"{result.scenario}, under {allocator}")
            for name, *cells in table.rows:
                pairs = zip(table.headings[1:], cells, strict=True)
                lines.append(f"{name}: " + "; ".join(" ".join(each) for each in pairs if each[1]))
            lines += [f"{name}: {text}" for name, text in command_facts(command)]
    return lines
