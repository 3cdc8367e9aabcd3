"""The layout that Python parses from the probe's header is the one that the compiler makes."""

import subprocess

from places import ROOT

from leakhunt._internal.agent.channel import STAGES
from leakhunt._internal.model import domains
from leakhunt._internal.sources.probe.layout import CONSTANTS, STRUCTS


def test_each_constant_size_and_offset_is_the_compilers(tmp_path):
    claims = [f"{name} == {value}ull" for name, value in CONSTANTS.items()]
    for name, kind in STRUCTS.items():
        claims.append(f"sizeof(struct {name}) == {kind.itemsize}")
        claims += [f"offsetof(struct {name}, {it}) == {at}" for it, (_, at) in kind.fields.items()]
    source = "#include <stddef.h>\n#include <shared.h>\n"
    source += "".join(f'_Static_assert({each}, "{each}");\n' for each in claims)
    command = ["cc", "-fsyntax-only", f"-I{ROOT}/allocators/probe", "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert (done.stderr, len(claims) > 150) == ("", True)


def test_the_stored_size_classes_and_the_agents_stages_are_the_probes():
    assert [
        domains.PYTHON_LARGE_CLASSES.start,
        domains.PYTHON_SMALL_CLASSES.start,
        domains.ANONYMOUS_MAPPING_CLASS,
        domains.JAVA_CLASS,
        domains.POOL_CLASSES.start,
        domains.POOL_CLASSES.stop,
        STAGES.index("step"),
    ] == [
        CONSTANTS[name]
        for name in (
            *("CLASS_PYTHON_LARGE", "CLASS_PYTHON_SMALL", "CLASS_ANONYMOUS_MAPPING"),
            *("CLASS_JAVA", "CLASS_POOL", "CLASS_COUNT", "STEP_STAGE"),
        )
    ]
    assert len(STAGES) <= CONSTANTS["FIRST_NAMED_STAGE"]
