"""Failures that other tracers have had, and the hazard of ours that answers each.

A hazard is the function of that name, in workload.py or under native/. Its witnesses are the
functions that leak in the midst of it: the recording must have their stacks. A full disk is
answered by tests/test_lost_*.py.
"""

from typing import NamedTuple


class Hazard(NamedTuple):
    name: str
    upstream: str
    witnesses: tuple[str, ...]


def _hazards(*rows):
    return [
        Hazard(name, f"https://github.com/{path}", tuple(witnesses or [name]))
        for name, path, *witnesses in map(str.split, rows)
    ]


_MEMRAY = "bloomberg/memray/issues"
_FIL = "pythonspeed/filprofiler/issues"
_ASYNC_PROFILER = "async-profiler/async-profiler/issues"
_GPERFTOOLS = "gperftools/gperftools/issues"
_DDPROF = "DataDog/ddprof/pull"
_DDTRACE = "DataDog/dd-trace-py/pull"

OF_THE_LOADER = _hazards(
    f"dlopen_races_tracing {_MEMRAY}/549 leak_while_loader_is_locked",
    f"loader_and_allocator_locks_invert {_ASYNC_PROFILER}/1151 leak_while_libraries_are_listed",
    f"library_already_unloaded {_ASYNC_PROFILER}/1256 leak_in_first_plugin leak_in_second_plugin",
    "dlsym_during_allocator_startup jemalloc/jemalloc/issues/2505 leak_after_early_look_ups",
)
(DYNAMIC_TLS,) = _hazards(
    f"dynamic_tls_allocates {_ASYNC_PROFILER}/1162 leak_after_thread_data_grew"
)
OF_THREADS = _hazards(
    f"allocator_calls_mmap_while_locked {_MEMRAY}/433 leak_that_makes_the_allocator_map",
    f"tls_destructors_allocate {_FIL}/99"
    " leak_in_thread_local_destructor leak_in_last_key_destructor",
    f"fork_while_another_thread_allocates {_GPERFTOOLS}/178 leak_beside_forks",
    f"tls_crash_after_fork {_DDPROF}/490 leak_on_forking_thread",
    f"logging_inside_hooks {_DDPROF}/425 leak_while_stderr_is_locked",
)
OF_EXCEPTIONS = _hazards(
    "traced_program_throws koute/bytehound/issues/17 leak_during_unwinding",
    "libgcc_frame_registry_deadlock ray-project/ray/pull/48671 leak_with_frames_registered",
)
(CUSTOM_STACKS,) = _hazards(f"custom_stacks {_DDPROF}/213 leak_on_coroutine leak_on_signal_stack")
(LIBUNWIND,) = _hazards(f"libunwind_captures_exceptions {_MEMRAY}/863 leak_while_libunwind_unwinds")
OF_THE_INTERPRETER = _hazards(
    f"gil_free_frame_registration {_MEMRAY}/251 leak_without_the_gil",
    f"fork_with_pending_frames {_MEMRAY}/196 leak_in_generator",
    f"inside_a_trace_function {_MEMRAY}/823 leak_in_tracer",
    f"report_writing_deadlocks {_FIL}/365 leak_in_finalizer",
    f"gc_during_realloc {_DDTRACE}/14550 leak_by_growing",
    f"hook_releases_the_gil {_DDTRACE}/16396 leak_while_holding_the_gil",
    f"frame_apis_reenter_the_allocator {_DDTRACE}/16661 leak_in_générateur",
)
COVERAGE, GREENLET = _hazards(
    f"coverage_tracer_active {_MEMRAY}/823 leak_under_coverage",
    f"greenlet_switch {_MEMRAY}/700 leak_in_greenlet",
)
SHUTDOWN, HARD_EXIT = _hazards(
    f"shutdown_while_threads_allocate {_MEMRAY}/289", f"native_hard_exit {_MEMRAY}/228"
)
# These two are one function of native/Hazards.java.
OF_THE_JVM = _hazards(
    f"jvm_with_jemalloc_crashes {_ASYNC_PROFILER}/1318 Hazards.underCompiledFrames",
    f"libunwind_crashes_a_jvm {_GPERFTOOLS}/1103 Hazards.underCompiledFrames",
)
