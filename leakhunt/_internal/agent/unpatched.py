"""Keeps the functions that the agent needs while a test's fixtures may have patched them."""

import json
import os
import time
from types import SimpleNamespace

# They are kept in an object, since freezegun and pyfakefs replace them in any module's globals.
real = SimpleNamespace(
    access=os.access,
    dumps=json.dumps,
    getpid=os.getpid,
    loads=json.loads,
    monotonic_ns=time.monotonic_ns,
    open=open,
    process_time_ns=time.process_time_ns,
    rename=os.rename,
    sleep=time.sleep,
)
