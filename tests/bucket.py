"""Cloud Storage's JSON API in memory on loopback, as far as gcsfs and TensorStore use it.

`python tests/bucket.py SCRIPT FLAG...` runs a script that may reach no other host.
"""

import contextlib
import http.server
import itertools
import json
import os
import re
import runpy
import sys
import threading
import urllib.parse
from unittest import mock


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        names = list(map(urllib.parse.unquote, re.findall(r"/o/([^/]+)", url.path)))
        with self.server.lock:
            status, content, *headers = self.route(url.path, names, body)
        if not isinstance(content, bytes):
            content = json.dumps(content).encode()
        self.send_response(status)
        for header in [*headers, ("Content-Length", len(content))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def route(self, path, names, body):
        objects = self.server.objects
        if path.startswith("/upload"):
            return self.upload(body)
        if not names:
            return 200, self.listing() if path.endswith("/o") else {"name": "bucket"}
        if names[0] not in objects:
            return 404, {"error": {"code": 404, "message": "no such object"}}
        if refusal := self.refusal(names[0]):
            return refusal
        data, generation = objects[names[0]]
        if self.command == "DELETE":
            del objects[names[0]]
            return 204, b""
        if "/rewriteTo/" in path:
            return 200, {"done": True, "resource": self.store(names[1], data)[1]}
        if "/moveTo/" in path:
            return self.store(names[1], objects.pop(names[0])[0])
        stamp = "x-goog-generation", generation
        if self.query.get("alt") != "media":
            return 200, self.describe(names[0]), stamp
        if not (span := re.match(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, stamp
        first = int(span[1]) if span[1] else max(0, len(data) - int(span[2]))
        part = data[first : int(span[2]) + 1 if span[1] and span[2] else None]
        return (
            206,
            part,
            stamp,
            ("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(data)}"),
        )

    def refusal(self, name):
        generation = str(self.server.objects.get(name, (None, 0))[1])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": {"code": 412, "message": "changed"}}
        return (304, b"") if self.query.get("ifGenerationNotMatch") == generation else None

    def describe(self, name):
        data, generation = self.server.objects[name]
        facts = {"bucket": "bucket", "name": name, "size": len(data), "generation": generation}
        return {key: str(value) for key, value in facts.items()} | {"kind": "storage#object"}

    def store(self, name, data):
        if refusal := self.refusal(name):
            return refusal
        self.server.objects[name] = data, next(self.server.generations)
        return 200, self.describe(name)

    def upload(self, body):
        if name := self.query.get("upload_id"):
            self.server.uploads[name] += body
            if self.headers["Content-Range"].endswith("*"):
                return 308, b"", ("Range", f"bytes=0-{len(self.server.uploads[name]) - 1}")
            return self.store(name, self.server.uploads.pop(name))
        if self.query["uploadType"] == "resumable":
            self.server.uploads[name := self.query.get("name") or json.loads(body)["name"]] = b""
            query = urllib.parse.urlencode({"upload_id": name})
            return 200, b"", ("Location", f"{self.server.url}/upload?{query}")
        if self.query["uploadType"] == "media":
            return self.store(self.query["name"], body)
        boundary = re.escape(body.splitlines()[0])
        parts = re.split(rb"\r?\n" + boundary, body)[:2]
        facts, data = (re.split(rb"\r\n\r\n|\n\n", part, maxsplit=1)[1] for part in parts)
        return self.store(json.loads(facts)["name"], data)

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        low, high = self.query.get("startOffset", ""), self.query.get("endOffset", "\U0010ffff")
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and low <= name < high:
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and "delimiter" in self.query:
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}


@contextlib.contextmanager
def serve():
    """The server, whose `objects` are gs://bucket, with this process and its children led to it."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.objects, server.uploads, server.generations = {}, {}, itertools.count(1)
    server.lock, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}"
    server.handle_error = lambda *_: None  # Clients get killed.
    # Without tokens and a metadata root, the clients would ask Google's hosts for credentials.
    environment = {
        "STORAGE_EMULATOR_HOST": server.url,
        "TENSORSTORE_GCS_HTTP_URL": server.url,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "GCE_METADATA_ROOT": server.url.removeprefix("http://"),
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "FSSPEC_GCS_TOKEN": "anon",
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, mock.patch.dict(os.environ, environment):
        yield server
        server.shutdown()


def only_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        assert host == "127.0.0.1", f"{event} {host}"


if __name__ == "__main__":
    sys.addaudithook(only_loopback)
    from orbax.checkpoint._src.path import gcs_utils

    # Orbax asks Google itself what kind of bucket it has.
    gcs_utils._get_bucket_info = lambda name: gcs_utils._BucketInfo()
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
