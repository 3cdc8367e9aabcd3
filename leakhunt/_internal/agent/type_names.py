"""Names a type as reports show it, and a key that must not be shown by its type."""


def type_name(kind: type) -> str:
    module = getattr(kind, "__module__", None)
    return kind.__qualname__ if module in ("builtins", None) else f"{module}.{kind.__qualname__}"


def hidden_key(key: object) -> str:
    return f"<{type_name(type(key))}>"
