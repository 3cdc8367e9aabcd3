"""Names a type as reports show it."""


def type_name(kind: type) -> str:
    module = getattr(kind, "__module__", None)
    return kind.__qualname__ if module in ("builtins", None) else f"{module}.{kind.__qualname__}"
