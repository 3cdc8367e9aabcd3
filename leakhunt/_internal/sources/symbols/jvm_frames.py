"""Java frames, from the names that the JVM gives."""

from leakhunt._internal.model.recording import Frame

# One that was never named: its class was unloaded, or the process ended first.
UNNAMED_FRAME = Frame("Java code")

_JDKS_OWN = ("java/", "javax/", "jdk/", "sun/", "com/sun/")
# These only carry a call, and their names differ from run to run.
_CALL_MACHINERY = ("$$Lambda", "java/lang/invoke/", "jdk/internal/reflect/")


def java_frame(signature: str, method: str, file: str, line: int) -> tuple[Frame, ...]:
    """`signature` is such as `Lcom/acme/Server;`. A native method has no line."""
    path = signature[1:-1]
    if any(part in path for part in _CALL_MACHINERY):
        return ()
    function, is_own = f"{path.replace('/', '.')}.{method}", not path.startswith(_JDKS_OWN)
    if not (file and line):
        return (Frame(function, own=is_own),)
    package, slash, _ = path.rpartition("/")
    return (Frame(function, package + slash + file, line, own=is_own),)
