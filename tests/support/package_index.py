"""Tiny wheels, and an index on loopback that serves them."""

import base64
import contextlib
import http.server
import json
import os
import threading
import zipfile


def write_wheel(folder, name, version, source="", requires=(), tag="py3-none-any"):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-{tag}.whl", f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    metadata += [f"Requires-Dist: {each}" for each in requires]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata) + "\n")
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@contextlib.contextmanager
def serve_index(folder, yanked=(), login=None, as_json=True):
    """Gives the index's URL, without the `login` (user:password) that it then demands."""

    def page(name):
        files = {
            each.name: "-".join(each.name.split("-")[:2]) in yanked
            for each in folder.glob(f"{name}-*")
        }
        if not files:
            return None
        if as_json:
            listed = [
                {"filename": file, "url": f"/files/{file}", "hashes": {}, "yanked": is_yanked}
                for file, is_yanked in files.items()
            ]
            return json.dumps({"meta": {"api-version": "1.0"}, "name": name, "files": listed})
        mark = ' data-yanked="broken"'
        return "".join(f'<a href="/files/{it}"{mark * files[it]}>{it}</a>' for it in files)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            expected = login and f"Basic {base64.b64encode(login.encode()).decode()}"
            if expected and self.headers["Authorization"] != expected:
                return self.send_error(401)
            section, name = self.path.strip("/").split("/", 1)
            if section == "files":
                kind, content = "application/zip", (folder / name).read_bytes()
            elif text := page(name):
                kind = "application/vnd.pypi.simple.v1+json" if as_json else "text/html"
                content = text.encode()
            else:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write(content) if self.command == "GET" else None

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/simple"
        finally:
            server.shutdown()


def isolate_settings(monkeypatch, folder):
    """So that neither this machine's indexes nor its caches take part."""
    for name in [each for each in os.environ if each.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("UV_CACHE_DIR", str(folder / "uv-cache"))
    monkeypatch.setenv("LEAKHUNT_CACHE", str(folder / "cache"))
