"""The functions that the agent needs while a test's fixtures may have patched them."""

import json
import os
import time
from types import SimpleNamespace

# Not as names of a module, which freezegun and pyfakefs search for what they replace.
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
