"""Stacks that people can read."""

import re
import shutil
import subprocess

import pytest
import toolchains
from fault_library import SOURCE

from leakhunt._internal.model.names import short_function
from leakhunt._internal.model.recording import Frame
from leakhunt._internal.sources.symbols.elf import Library, demangle


def line_of(text):
    return next(n for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if text in line)


def native_stack(soak, library):
    source = (
        f"faults = ctypes.CDLL({str(library)!r})\ndef step(s, i): faults.allocate_with_new(99, 0)"
    )
    first, *native = soak(source, iterations=500).findings[0].stack
    assert (first.function, first.own) == ("step", True)
    return native


@pytest.mark.parametrize("separate", [False, True])
def test_debug_information_gives_lines_and_inlined_frames(soak, fault_library, tmp_path, separate):
    library = shutil.copy(fault_library, tmp_path)
    if separate:
        subprocess.run(["objcopy", "--only-keep-debug", library, f"{library}.debug"], check=True)
        subprocess.run(
            ["objcopy", "-S", f"--add-gnu-debuglink={library}.debug", library], check=True
        )
    outer, method, inlined = native_stack(soak, library)
    assert (outer.function, outer.line) == ("allocate_with_new", line_of("Decoder().open"))
    assert (short_function(method), method.line) == (
        "audio::Decoder::open",
        line_of("= inlined_helper"),
    )
    assert (inlined.inlined, inlined.file, inlined.line) == (
        True,
        str(SOURCE),
        line_of("return new char"),
    )


def test_systemtaps_notes_are_not_taken_for_the_build_id():
    red_hats_libc = toolchains.glibc_folder("2.28", toolchains.THIS_MACHINE) / "libc.so.6"
    assert re.fullmatch("[0-9a-f]{40}", Library(red_hats_libc).build_id)


def test_a_stripped_function_is_named_by_its_start_and_the_build(soak, fault_library, tmp_path):
    named = native_stack(soak, fault_library)[1]
    subprocess.run(["objcopy", "-S", fault_library, tmp_path / "libbare.so"], check=True)
    exported, hidden = native_stack(soak, tmp_path / "libbare.so")
    assert exported.function == "allocate_with_new"
    assert (hidden.function, hidden.file) == (f"libbare.so+{named.offset:#x}", None)
    assert hidden.build_id == named.build_id is not None


@pytest.mark.parametrize(
    ("symbol", "shown"),
    [
        (
            "_ZNSt6vectorIiSaIiEE17_M_realloc_insertIJRKiEEEvN9__gnu_cxx17__normal_iteratorIPiS1_EEDpOT_",
            "std::vector::_M_realloc_insert",
        ),
        ("_ZNK3ort6KernelclEi", "ort::Kernel::operator()"),
        ("_ZN12_GLOBAL__N_14growEm.cold", "grow"),
        ("_ZN5alloc7raw_vec11finish_grow17h0123456789abcdefE", "alloc::raw_vec::finish_grow"),
        (
            "_ZN60_$LT$alloc..string..String$u20$as$u20$core..clone..Clone$GT$5clone17h0123456789abcdefE",
            "<alloc::string::String as core::clone::Clone>::clone",
        ),
        ("_RNvNtCs1234_10tokenizers6models5merge", "tokenizers::models::merge"),
        ("unix_mmap.constprop.0", "unix_mmap"),
        ("_Zbroken", "_Zbroken"),
        ("f", "f"),
    ],
)
def test_names(symbol, shown):
    assert short_function(Frame(demangle(symbol), library="lib.so")) == shown
