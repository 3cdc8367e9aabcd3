"""Names Java's frames and classes, and tells the user's frames from those of dependencies."""

from ..model.recording import Frame, Recording

# A frame that was never named: its class was unloaded, or the process ended first.
UNNAMED_FRAME = Frame("Java code")
# The innermost frame of an object's stack is this and its class.
NEW = "new "
_DEPENDENCIES = (
    *("java.", "javax.", "jakarta.", "jdk.", "sun.", "com.sun.", UNNAMED_FRAME.function, NEW),
    *("kotlin.", "kotlinx.", "scala.", "groovy.", "org.codehaus.", "clojure.", "py4j."),
    *("ai.onnxruntime.", "ai.djl.", "org.pytorch.", "org.tensorflow.", "org.bytedeco."),
    *("org.nd4j.", "org.deeplearning4j.", "ml.dmlc.", "org.apache.", "org.eclipse."),
    *("org.springframework.", "org.jboss.", "org.glassfish.", "org.hibernate.", "org.junit."),
    *("org.slf4j.", "ch.qos.", "com.fasterxml.", "com.github.benmanes.", "okhttp3.", "okio."),
    *("com.google.common.", "com.google.protobuf.", "com.google.gson.", "reactor.", "akka."),
    *("io.netty.", "io.grpc.", "io.vertx.", "io.quarkus.", "io.micronaut.", "io.undertow."),
    *("io.micrometer.", "io.prometheus.", "io.opentelemetry.", "software.amazon."),
)
# Anyone may publish under these, so the third part of a package names its owner.
_SHARED_ROOTS = ("com.github.", "io.github.")
_PRIMITIVES = {
    "Z": "boolean",
    "B": "byte",
    "C": "char",
    "S": "short",
    "I": "int",
    "J": "long",
    "F": "float",
    "D": "double",
}
# These only carry a call, and their names differ from run to run.
_CALL_MACHINERY = ("$$Lambda", "java/lang/invoke/", "jdk/internal/reflect/")


def _class_name(signature: str) -> str:
    element = signature.lstrip("[")
    name = _PRIMITIVES.get(element) or element[1:-1].replace("/", ".")
    # A lambda's class has an address in its name, which differs from run to run.
    return "".join(name.partition("$$Lambda")[:2]) + "[]" * (len(signature) - len(element))


def java_frame(signature: str, method: str, file: str, line: int) -> tuple[Frame, ...]:
    """Make a frame from a signature such as `Lcom/acme/Server;`. A native method has no line."""
    if not method:
        return (Frame(NEW + _class_name(signature)),)
    path = signature[1:-1]
    if any(part in path for part in _CALL_MACHINERY):
        return ()
    function = f"{path.replace('/', '.')}.{method}"
    if not (file and line):
        return (Frame(function),)
    package, slash, _ = path.rpartition("/")
    return (Frame(function, package + slash + file, line),)


def is_known_dependency(frame: Frame) -> bool:
    return frame.function.startswith(_DEPENDENCIES)


def _organisation(frame: Frame) -> tuple[str, ...]:
    """Return the start of its package, such as `com.acme`, which is empty if it has none."""
    package = frame.function.split(".")[:-2]
    if frame.function.startswith(_SHARED_ROOTS):
        return tuple(package[:3])
    return tuple(package[: 2 if package and len(package[0]) <= len("com") else 1])


def find_dependencies(recording: Recording) -> set[Frame]:
    """Return the Java frames of other organisations than the one whose `main` started the JVM."""
    if not recording.history.jvm_code_resident or recording.python_version:
        return set()
    java = [it for it in recording.frames if not (it.library or is_known_dependency(it))]
    own = {_organisation(each) for each in java if each.function.endswith(".main")} - {()}
    return {each for each in java if own and _organisation(each) not in (*own, ())}
