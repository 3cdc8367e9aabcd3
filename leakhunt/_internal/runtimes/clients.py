"""Advises on the libraries that stand beside a model in a service: metrics, and clients."""

from dataclasses import replace

from ..judge.remedies import Remedy
from ..judge.runtime import Runtime

_CLIENTS = Remedy(
    cause="a client that is made for each call",
    kinds=("native", "fd", "thread"),
    frames=r"^(Async|Base)?(Client|ClientSession|Session|Channel|PoolManager)\.__init__ "
    r"\S*/(httpx\d?|aiohttp|requests|urllib3|grpc|boto3|botocore)/|"
    r"^(\w+\.)?create_client \S*/botocore/",
    advice="Each client has its own connections and certificates. Make one at start-up and "
    "share it, or close each one, as `with` does.",
)
_REMEDIES = (
    Remedy(
        cause="a metric whose label takes a new value for each request",
        kinds=("python",),
        frames=r"^(\w+\.)?labels \S*/prometheus_client/metrics\.py",
        advice="A metric keeps a series for every value that a label has had. Give labels only "
        "values from a small fixed set, such as a route's pattern, and never an id or a raw path.",
    ),
    _CLIENTS,
    # A part of a closed client, such as its headers, has the same stack.
    replace(_CLIENTS, kinds=("python",), types=r"SSLContext|Client|Session|Channel|Pool|Transport"),
)

RUNTIME = Runtime(remedies=_REMEDIES)
