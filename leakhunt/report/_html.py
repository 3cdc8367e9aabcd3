from leakhunt.record._recording import Run
from leakhunt.record._result import Result


def render_html(run: Run, result: Result) -> str:
    return ""
