"""Tells the probe which route a server is serving, and carries a task's label into thread pools.

The probe runs this file in the middle of a program, on a thread of its own. So it imports nothing
that is not loaded already, and looks only at the frameworks that the program has imported. Each
hook returns before the program's handler runs, and so appears in none of its tracebacks.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextvars import ContextVar
    from typing import Any

_NO_ROUTE = "(no route)"
_MOUNTS = "leakhunt.mounts"  # in an ASGI scope, the patterns of the mounts that it has passed
# A client can make up any method, and each would take a place among the routes.
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "*")


def _http_route(method: str, pattern: "str | None") -> str:
    return f"{method if method in _METHODS else 'OTHER'} {pattern}" if pattern else _NO_ROUTE


def _starlette_route(route: "Any", scope: "Any") -> str:
    # FastAPI keeps the prefixes of included routers apart from the route itself.
    included = scope.get("fastapi", {}).get("effective_route_context")
    pattern = getattr(included, "path_format", None) or route.path_format
    return _http_route(scope["method"], scope.get(_MOUNTS, "") + pattern)


def _flask_route(request: "Any") -> str:
    # The path at which the application is mounted may hold a value, such as a tenant's name.
    parts = request.script_root.split("/")[1:]
    mount = "".join(
        f"/{it}" if it == "api" or (it[1:].isdigit() and it[0] == "v") else "/*" for it in parts
    )
    return _http_route(request.method, request.url_rule and mount + request.url_rule.rule)


class Labels:
    def __init__(self, label: "ContextVar[bytes]", on_route: "Callable[[str], None]") -> None:
        """`on_route` counts a request and labels the running task, or with "" ends its route."""
        self._label = label
        self._on_route = on_route
        self._hooked: set[str] = set()
        self._route_types: list[type] = []
        self._undoings: list[Callable[[], object]] = []

    def _replace(self, owner: object, name: str, hook: object) -> None:
        original = getattr(owner, name)
        setattr(owner, name, hook)

        def undo() -> None:
            if getattr(owner, name) is hook:  # or another tool has wrapped it, and still calls it
                setattr(owner, name, original)

        self._undoings.append(undo)

    def _connect(self, signal: "Any", receiver: object) -> None:
        signal.connect(receiver, weak=False)
        self._undoings.append(lambda: signal.disconnect(receiver))

    def remove(self) -> None:
        """Take every hook out. Following routes again puts them back."""
        self._hooked.clear()
        self._route_types.clear()
        while self._undoings:
            self._undoings.pop()()

    def _hook(self, module_name: str, install: "Callable[[Any], None]") -> None:
        module = sys.modules.get(module_name)
        is_half_made = getattr(getattr(module, "__spec__", None), "_initializing", False)
        if module and not is_half_made and module_name not in self._hooked:
            self._hooked.add(module_name)
            try:  # noqa: SIM105 (contextlib may not be loaded)
                install(module)
            except Exception:  # a release that is built otherwise goes without labels
                pass

    def _enter(self, find_route: "Callable[[], str]") -> None:
        try:  # noqa: SIM105
            self._on_route(find_route())
        except Exception:  # no request may fail for the sake of its label
            pass

    def _leave(self, *_: object, **__: object) -> None:
        self._on_route("")

    def follow_executors(self) -> None:
        self._hook("concurrent.futures.thread", self._hook_thread_pools)

    def follow_routes(self) -> None:
        self.follow_executors()
        self._hook("starlette.routing", self._hook_starlette)
        self._hook("starlette.middleware.errors", self._hook_asgi_entry)
        self._hook("fastapi.routing", lambda module: self._hook_asgi_route(module.APIRoute))
        self._hook("flask", self._hook_flask)
        self._hook("django.core.handlers.base", self._hook_django)
        self._hook("aiohttp.web_urldispatcher", self._hook_aiohttp)
        self._hook("grpc._server", self._hook_grpc)
        self._hook("grpc.aio._server", self._hook_async_grpc)

    def _carrying(self, value: bytes, function: "Any") -> "Callable[..., Any]":
        """Return `function`, made to run under a label in whichever context it is called."""

        def with_leakhunt_label(*arguments: "Any", **keywords: "Any") -> "Any":
            token = self._label.set(value)
            try:
                return function(*arguments, **keywords)
            finally:
                self._label.reset(token)

        return with_leakhunt_label

    def _hook_thread_pools(self, module: "Any") -> None:
        """`run_in_executor` does not hand the task's context on, as `asyncio.to_thread` does."""
        original = module.ThreadPoolExecutor.submit

        def submit(pool: "Any", function: "Any", /, *arguments: "Any", **keywords: "Any") -> "Any":
            # A pool of interpreters pickles the function.
            modules = (each.__module__ for each in type(pool).__mro__)
            if "concurrent.futures.interpreter" not in modules and (value := self._label.get(None)):
                function = self._carrying(value, function)
            return original(pool, function, *arguments, **keywords)

        self._replace(module.ThreadPoolExecutor, "submit", submit)

    def _hook_asgi_route(self, route_type: "Any") -> None:
        if not (original := vars(route_type).get("handle")):
            return

        def handle(route: "Any", scope: "Any", receive: "Any", send: "Any") -> "Any":
            # Where a subclass is hooked too and calls this, the request has been counted.
            if [each for each in self._route_types if isinstance(route, each)][-1:] == [route_type]:
                self._enter(lambda: _starlette_route(route, scope))
            return original(route, scope, receive, send)

        self._route_types.append(route_type)
        self._replace(route_type, "handle", handle)

    def _hook_starlette(self, module: "Any") -> None:
        original = module.Mount.handle

        def handle(mount: "Any", scope: "Any", receive: "Any", send: "Any") -> "Any":
            # The scope's own root_path has the values, and not the pattern.
            scope[_MOUNTS] = scope.get(_MOUNTS, "") + getattr(mount, "path", "")
            return original(mount, scope, receive, send)

        self._replace(module.Mount, "handle", handle)
        self._hook_asgi_route(module.Route)

    def _hook_asgi_entry(self, module: "Any") -> None:
        """asyncio can start a request in a copy of the context of the last on its connection."""
        original = module.ServerErrorMiddleware.__call__

        def call(outermost: "Any", scope: "Any", receive: "Any", send: "Any") -> "Any":
            self._leave()
            return original(outermost, scope, receive, send)

        self._replace(module.ServerErrorMiddleware, "__call__", call)

    def _hook_flask(self, flask: "Any") -> None:
        def on_request(*_: object, **__: object) -> None:
            self._enter(lambda: _flask_route(flask.request))

        self._connect(flask.request_tearing_down, self._leave)
        self._connect(flask.request_started, on_request)

    def _hook_django(self, module: "Any") -> None:
        original = module.BaseHandler.resolve_request

        def route_of(request: "Any") -> str:
            match = request.resolver_match
            return _http_route(request.method, match and f"/{match.route.lstrip('^').rstrip('$')}")

        def resolve_request(handler: "Any", request: "Any") -> "Any":
            try:
                return original(handler, request)
            finally:
                self._enter(lambda: route_of(request))

        self._connect(sys.modules["django.core.signals"].request_finished, self._leave)
        self._replace(module.BaseHandler, "resolve_request", resolve_request)

    def _hook_aiohttp(self, module: "Any") -> None:
        original = module.UrlMappingMatchInfo.freeze

        def route_of(route: "Any") -> str:
            return _http_route(route.method, getattr(route.resource, "canonical", None))

        def freeze(match: "Any") -> None:
            """aiohttp calls this once for each request, in its task, when it has been routed."""
            self._enter(lambda: route_of(match.route))
            original(match)

        self._replace(module.UrlMappingMatchInfo, "freeze", freeze)

    def _hook_grpc(self, module: "Any") -> None:
        original = module._find_method_handler

        def labelled(handler: "Any", event: "Any", state: "Any", method: "Any") -> "Any":
            name = hasattr(method, "name") and method.name()
            route = (name or event.call_details.method.decode()) if handler else _NO_ROUTE
            state.context.run(self._on_route, route)
            # The request is decoded on the server's polling thread, outside the call's context.
            if handler and (decode := handler.request_deserializer):
                value = state.context[self._label]
                return handler._replace(request_deserializer=self._carrying(value, decode))
            return handler

        def find_method_handler(*arguments: "Any") -> "Any":
            handler = original(*arguments)
            try:
                return labelled(handler, *arguments[:3])
            except Exception:  # as in `_enter`
                return handler

        self._replace(module, "_find_method_handler", find_method_handler)

    def _hook_async_grpc(self, module: "Any") -> None:
        original = module.cygrpc._find_method_handler

        async def find_method_handler(method: str, *arguments: "Any") -> "Any":
            handler = await original(method, *arguments)
            self._enter(lambda: method if handler else _NO_ROUTE)
            return handler

        self._replace(module.cygrpc, "_find_method_handler", find_method_handler)
