"""A stand-in for the Hugging Face hub on loopback: enough to upload a folder and to fetch it."""

import base64
import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

COMMIT = "c" * 40


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(content)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), self.server.url
        if self.path.endswith("/repos/create"):
            made = json.loads(body)
            return self.reply({"url": f"{url}/{made['organization']}/{made['name']}"})
        if "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(
                {"files": [{"path": f["path"], **modes} for f in json.loads(body)["files"]]}
            )
        if found := re.match("/api/models/(.*)/commit/", self.path):
            files = (
                line["value"]
                for line in map(json.loads, body.splitlines())
                if line["key"] == "file"
            )
            stored = self.server.repositories.setdefault(found[1], {})
            stored |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            return self.reply(
                {"commitUrl": f"{url}/{found[1]}/commit/{COMMIT}", "commitOid": COMMIT}
            )
        return self.reply({})

    def do_GET(self):
        path = urllib.parse.unquote(self.path.partition("?")[0]).removeprefix("/api/models")
        _, owner, name, action, revision, file = (path.split("/", 5) + [""] * 5)[:6]
        self.server.asked.append(file)
        if (stored := self.server.repositories.get(f"{owner}/{name}")) is None:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if revision not in ("", "main", COMMIT):
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        oids = {at: hashlib.sha1(content).hexdigest() for at, content in stored.items()}
        if action == "tree":
            return self.reply(
                [
                    {"type": "file", "path": at, "size": len(stored[at]), "oid": oids[at]}
                    for at in stored
                ]
            )
        if action != "resolve":
            return self.reply(
                {
                    "id": f"{owner}/{name}",
                    "sha": COMMIT,
                    "siblings": [{"rfilename": at} for at in stored],
                }
            )
        if file not in stored:
            return self.reply({}, 404, X_Error_Code="EntryNotFound")
        return self.reply(stored[file], ETag=f'"{oids[file]}"', X_Repo_Commit=COMMIT)

    do_HEAD = do_GET


@contextlib.contextmanager
def serving():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.asked = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
