"""Provokes the hazards that HAZARDS names, each in turn. It is both a scenario and a program.

A hazard is a function of this file, or else of a native library. A crash or a hang prints the
stack, and leaves the hazard's name in the file that HAZARD_TRAIL names.
"""

import ctypes
import faulthandler
import functools
import gc
import itertools
import os
import signal
import sys
import threading

DEADLINE_SECONDS = 120
ROUNDS = int(os.environ["HAZARD_ROUNDS"])
KEPT = []

native = ctypes.CDLL(f"{os.environ['HAZARD_FOLDER']}/libhazards.so")
process = ctypes.CDLL(None)


@functools.cache
def start_daemon(pause_microseconds, _number=0):
    threading.Thread(
        target=native.allocate_for_ever, args=(pause_microseconds,), daemon=True
    ).start()


def on_threads(*functions):
    threads = [threading.Thread(target=each) for each in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def shutdown_while_threads_allocate():
    """The threads start in `teardown`, so as not to take the other hazards' time."""
    native.plant()


def gil_free_frame_registration():
    """Each thread's code is new to the probe, and is freed afterwards."""
    source = "def leak_without_the_gil():\n" + "    native.plant()\n" * 3
    spaces = [{"native": native} for _ in range(3)]
    for space in spaces:
        exec(source, space)
    on_threads(*(space.pop("leak_without_the_gil") for space in spaces))


def fork_with_pending_frames():
    def leak_in_generator():
        child = os.fork()
        if not child:
            sys.setprofile(None)
        native.plant()
        yield child

    sys.setprofile(lambda *_: None)
    (child,) = leak_in_generator()
    sys.setprofile(None)
    if not child:
        native.leak_in_child()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def native_hard_exit(_rounds=itertools.count(1)):  # noqa: B008
    native.plant()
    if next(_rounds) == ROUNDS and "serve" not in sys.argv:
        exit_hard()


def exit_hard():
    start_daemon(100)
    function, _, way = os.environ["HAZARD_EXIT"].partition(" ")
    library = process if way else ctypes.PyDLL(None)
    on_threads(lambda: library[function](7)) if way else library[function](7)


def inside_a_trace_function():
    def leak_in_tracer(_frame, event, _argument):
        if event == "line":
            native.plant()
        return leak_in_tracer

    sys.settrace(leak_in_tracer)
    (lambda: None)()
    sys.settrace(None)


@functools.cache
def coverage_tracer():
    import coverage

    return coverage.Coverage(data_file=None, config_file=False, include=[__file__])


def coverage_tracer_active():
    def leak_under_coverage():
        assert "Tracer" in repr(sys.gettrace())
        native.plant()

    with coverage_tracer().collect():
        on_threads(leak_under_coverage)


def greenlet_switch():
    """A switch allocates, to save the stack, while the thread's frames are half exchanged."""
    import greenlet

    def leak_in_greenlet(depth):
        if depth:
            return list(map(leak_in_greenlet, [depth - 1]))
        sys.setprofile(lambda *_: None)
        greenlet.getcurrent().parent.switch()
        sys.setprofile(None)
        native.plant()
        return greenlet.getcurrent().parent.switch()

    greenlets = [greenlet.greenlet(leak_in_greenlet) for _ in range(4)]
    for depth, each in enumerate(greenlets):
        each.switch(5 * depth)
    for each in greenlets:
        each.switch()
    greenlets[0].switch()  # it ends, and the others are killed


def report_writing_deadlocks():
    """Checkpoints and the inspection run beside a thread in the hooks, and run finalizers."""

    class Cycle:
        def __del__(self):
            leak_in_finalizer()

    start_daemon(1000)
    cycle = Cycle()
    cycle.itself = cycle


def leak_in_finalizer():
    native.plant()
    open(os.devnull).close()


def gc_during_realloc():
    """A collection would visit the element's children at the address that they have just left."""
    from _elementtree import Element

    children, parent = [Element("child")] * 300, Element("parent")
    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10**6, 10**6)
    leak_by_growing(parent, children)
    gc.set_threshold(*thresholds)
    assert list(parent) == children


def leak_by_growing(parent, children):
    parent.extend(children)
    KEPT.append(parent)


def hook_releases_the_gil():
    """No bytecode runs while the list is built, so the other thread must not get a turn."""
    box, is_over = [0], threading.Event()

    def count():
        while not is_over.wait(1e-5):
            box[0] += 1

    def leak_while_holding_the_gil():
        texts = list(map("{} turns".format, map(box.__getitem__, itertools.repeat(0, 1000))))
        is_over.set()
        KEPT.extend((texts[0], texts[-1]))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    on_threads(count, leak_while_holding_the_gil)
    sys.setswitchinterval(interval)
    assert KEPT[-2] == KEPT[-1]


def frame_apis_reenter_the_allocator():
    """The API would give the frame an object, and its name a copy in UTF-8. Both would show."""

    def leak_in_générateur():
        yield KEPT.append(bytes(200))

    generator = leak_in_générateur()
    name_bytes = sys.getsizeof(generator.gi_code.co_name)
    next(generator)
    assert sys.getsizeof(generator.gi_code.co_name) == name_bytes
    if sys.version_info.minor > 10:  # before that, every frame is an object
        assert "frame" not in [type(each).__name__ for each in gc.get_referents(generator)]


def setup():
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    names = os.environ["HAZARDS"].split()
    hazards = {
        name: globals().get(name) or getattr(native, name, None) or process[name] for name in names
    }
    state = hazards, os.open(os.environ["HAZARD_TRAIL"], os.O_WRONLY | os.O_CREAT)
    step(state, -1)  # imports in the loop would be thousands of suspects, each to be judged
    return state


def begin(name, trail):
    os.pwrite(trail, name.ljust(60).encode(), 0)
    signal.alarm(DEADLINE_SECONDS)


def step(state, _):
    hazards, trail = state
    for name, provoke in hazards.items():
        begin(name, trail)
        provoke()
    begin("a checkpoint, or the inspection", trail)


def teardown(state, pause_microseconds=0):
    hazards, trail = state
    if "shutdown_while_threads_allocate" in hazards:
        begin("shutdown_while_threads_allocate", trail)
        for number in range(3):
            start_daemon(pause_microseconds, number)


def serve():
    """As a live service, it does a round for each line that it reads, and answers with one."""
    state = setup()
    print(flush=True)
    for i, _ in enumerate(sys.stdin):
        step(state, i)
        gc.collect()  # leakhunt forces no collection here, and one hazard is in a finalizer
        print(flush=True)
    if "HAZARD_EXIT" in os.environ:
        exit_hard()
    teardown(state, pause_microseconds=300)


if __name__ == "__main__" and "serve" in sys.argv:
    serve()
elif __name__ == "__main__":
    state, mark = setup(), ctypes.PyDLL(None).leakhunt_mark
    for i in range(ROUNDS):
        mark(None)
        step(state, i)
    teardown(state, pause_microseconds=300)  # here they run all through the inspection
