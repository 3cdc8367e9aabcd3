"""Searches for holders with the agent alone, and prints what was found as JSON."""

import collections
import ctypes
import gc
import importlib
import importlib.util
import json
import os
import queue
import sys
import threading
import weakref
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "soak"))
spec = importlib.util.spec_from_file_location(
    "agent", ROOT / "leakhunt/_internal/agent/__init__.py"
)
sys.modules["agent"] = importlib.util.module_from_spec(spec)
budgets = importlib.import_module("agent.holders.budget")
inspection = importlib.import_module("agent.holders.search")

LAST = LIST = DICT = SET = DEQUE = TUPLE = None
AT_THE_TOP = {"pending": []}


def payloads(count=40):
    return [os.urandom(100) for _ in range(count)]


def addresses(objects):
    return [id(each) for each in objects]


def find(sites, room_bytes=1 << 30, keeps_private=False):
    """Return each site's holder, and the cost. A site is a list of the addresses of payloads."""
    request = {
        "sites": {
            name: {"is_python": True, "blocks": [(at, 133, []) for at in found]}
            for name, found in sites.items()
        },
        "arenas": [],
        "collector_enabled": True,
        "keeps_private": keeps_private,
        "tracemalloc": False,
        "has_native_growth": False,
    }
    budget = budgets.Budget(room_bytes)
    subject = inspection.Subject(sys.modules["__main__"], {}, {})
    answer = inspection.inspect_after_soak(request, subject, budget, None, lambda _: [])
    return {name: found["holder"] for name, found in answer.sites.items()}, budget.cost()._asdict()


def shapes():
    import large_heaps

    found = {}
    kept = payloads()
    for shape, build in large_heaps.SHAPES.items():
        globals()["LAST"] = build(200_000)
        holders, cost = find({shape: addresses(kept)}, room_bytes=8 << 20)
        found[shape] = {"holder": holders[shape], **cost}
        hide(LAST)
    return found


def hide(heap):
    """Keep a heap out of the next search's sight, and its memory from being used again."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(heap))


def disturbed():
    """The payloads come last, behind entries that another thread keeps making and freeing."""
    names = globals()
    names["LIST"] = [[] for _ in range(20_000)]
    names["DICT"] = {str(number): [] for number in range(20_000)}
    names["SET"] = {(str(number),) for number in range(20_000)}
    names["DEQUE"] = collections.deque([] for _ in range(20_000))
    sites = {}
    for name, add in {
        "list": LIST.append,
        "dict": lambda each: DICT.update({id(each): each}),
        "set": SET.add,
        "deque": DEQUE.append,
    }.items():
        sites[name] = [add((each,)) or id(each) for each in payloads()]
    is_over = threading.Event()

    def churn():
        number = 0
        while not is_over.is_set():
            number += 1
            LIST[number % 20_000] = [[number]]
            DICT[str(number % 20_000)] = collections.OrderedDict(a=iter([number]))
            DICT[-number] = None
            SET.add(number)
            DEQUE.append([number])
            if number % 50:
                del DICT[-number]
                SET.remove(number)
                DEQUE.pop()

    sys.setswitchinterval(1e-5)
    thread = threading.Thread(target=churn)
    thread.start()
    try:
        return find(sites)[0]
    finally:
        is_over.set()
        thread.join()


def littered():
    """Count the cycles that another thread drops during a search, and the most alive at once."""
    globals()["LIST"] = [[] for _ in range(500_000)]
    kept = payloads()
    alive, counts = weakref.WeakSet(), []
    is_over = threading.Event()

    def litter():
        while not is_over.wait(0.0001):
            for _ in range(100):
                record = Record()
                record.previous = record
                alive.add(record)
            counts.append(len(alive))

    sys.setswitchinterval(1e-4)
    gc.enable()
    thread = threading.Thread(target=litter)
    thread.start()
    try:
        holders, _ = find({"site": addresses(kept)})
    finally:
        is_over.set()
        thread.join()
    return {
        "holder": holders["site"],
        "made": 100 * len(counts),
        "most_alive": max(counts),
        "is_enabled": gc.isenabled(),
    }


def private_bytes():
    text = Path("/proc/self/smaps_rollup").read_text()
    return int(text.partition("Private_Dirty:")[2].split()[0]) * 1024


def forked():
    def rows():
        return ((bytes(300), []) for _ in range(50_000))

    names = globals()
    names["LIST"], names["TUPLE"] = list(rows()), tuple([[] for _ in range(200_000)])
    names["DICT"], names["DEQUE"] = dict(enumerate(rows())), collections.deque(rows())
    names["SET"] = {os.urandom(300) for _ in range(50_000)}
    shared_bytes = private_bytes()
    walk = sys.modules["agent.holders.walk"]
    walk._LONGEST_SHARED_TABLE = 10_000  # so that these two are read last
    if os.fork():
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    sites = {}
    for name, add in {
        "list": LIST[25_000][1].append,
        "dict": DICT[25_000][1].append,
        "set": SET.add,
        "deque": DEQUE.append,
        "tuple": TUPLE[100_000].append,
    }.items():
        sites[name] = [add(each) or id(each) for each in payloads()]
    before_bytes = private_bytes()
    holders, _ = find(sites)
    copied_bytes = private_bytes() - before_bytes
    return {
        "holders": [*holders.values()],
        "shared_bytes": shared_bytes,
        "copied_bytes": copied_bytes,
    }


class Record:
    def __init__(self, previous=None):
        self.previous = previous
        self.entries = []


def shortest():
    """Every record can also be reached from the last, through a long chain."""
    names = globals()
    names["LIST"] = []
    for _ in range(100_000):
        names["LAST"] = Record(LAST)
        LIST.append(LAST)
    for record in LIST[::2500]:
        record.entries += payloads(1)
    site = [id(record.entries[0]) for record in LIST[::2500]]
    return find({"site": site}, room_bytes=8 << 20)[0]["site"]


def keys():
    data = json.loads('["ann@example.com", "open sessions", 5550100, 7]')
    names = globals()
    names["LIST"] = [Record(), queue.Queue(), Record()]
    names["DICT"] = {"open sessions": [], 8080: [], data[0]: [], data[2]: [], data[3]: []}
    names["LAST"] = {data[1]: [], (data[0], 7): []}
    from_data = "user_" + data[0][2::-1]  # user_nna, which this comment does not make a constant
    setattr(LIST[2], from_data, [])
    names[from_data] = []
    containers = {
        "a literal": DICT["open sessions"],
        "a literal at the top of the module": next(iter(AT_THE_TOP.values())),
        "a literal number": DICT[8080],
        "data": DICT[data[0]],
        "data that equals a literal": LAST[data[1]],
        "a number from data": DICT[data[2]],
        "a small number": DICT[7],
        "a tuple": LAST[data[0], 7],
        "an attribute": LIST[0].entries,
        "an attribute of a library": LIST[1].queue,
        "an attribute from data": getattr(LIST[2], from_data),
        "a global from data": names[from_data],
    }
    sites = {}
    for name, container in containers.items():
        container.extend(payloads())
        sites[name] = addresses(container)
    masked, whole = (find(sites, keeps_private=keeps)[0] for keeps in (False, True))
    return {name: (masked[name][-1], whole[name][-1]) for name in sites}


gc.disable()
print(json.dumps(globals()[sys.argv[1]]()))
