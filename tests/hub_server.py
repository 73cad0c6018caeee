"""A stand-in for the Hub on loopback, with the routes that the real client uses to push and to download."""

import base64
import hashlib
import json
import re
from collections import defaultdict
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, READER = "hf_test", "hf_reader"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.commits = defaultdict(dict), {}, defaultdict(list)
        self.private = {}  # a repository keeps the visibility that it was created with
        self.rejected_file = None  # A commit that has this file fails.


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def revision(self, repo):
        return hashlib.sha1(f"{repo} {len(self.server.commits[repo])}".encode()).hexdigest()

    def do_GET(self):
        path, repos = unquote(urlsplit(self.path).path), self.server.repos
        if path == "/api/whoami-v2":
            known = self.headers["Authorization"] in (f"Bearer {TOKEN}", f"Bearer {READER}")
            return self.reply({"name": "tester"} if known else {"error": "Invalid token"}, 200 if known else 401)
        if path.endswith("/auth-check/write"):
            return self.reply({}, 200 if self.headers["Authorization"] == f"Bearer {TOKEN}" else 403)
        if found := re.fullmatch(r"/(\w+/[\w-]+)/resolve/\w+/(.+)", path):
            content, commit = repos[found[1]].get(found[2]), self.revision(found[1])
            if content is not None:
                return self.reply(content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=commit)
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if found := re.fullmatch(r"/api/models/(\w+/[\w-]+)/tree/\w+", path):
            files = repos[found[1]].items()
            return self.reply([{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files])
        if found := re.fullmatch(r"/api/models/(\w+/[\w-]+)(/revision/\w+)?", path):
            siblings = [{"rfilename": name} for name in repos[found[1]]]
            about = {"id": found[1], "sha": self.revision(found[1]), "private": self.server.private.get(found[1])}
            return self.reply(about | {"siblings": siblings, "tags": []})
        self.reply({}, 404, X_Error_Code="EntryNotFound")

    def do_POST(self):
        path, hub = urlsplit(self.path).path, self.server
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.command == "PUT":
            hub.blobs[path.split("/")[-1]] = body
        elif self.headers["Authorization"] == f"Bearer {READER}":
            return self.reply({"error": "Forbidden"}, 403)
        elif path == "/api/repos/create":
            asked = json.loads(body)
            name = f"tester/{asked['name']}"
            hub.private.setdefault(name, asked.get("visibility") == "private" or bool(asked.get("private")))
            return self.reply({"url": f"{hub.url}/{name}"})
        elif "/preupload/" in path:
            modes = {
                file["path"]: "lfs" if file["path"].endswith((".safetensors", ".bin")) else "regular"
                for file in json.loads(body)["files"]
            }
            stored = hub.repos[re.search(r"models/(.+)/preupload", path)[1]].get(".gitignore", b"").decode()
            patterns = json.loads(body).get("gitIgnore", stored).split()
            ignored = {name: any(fnmatch(f"/{name}", f"*/{pattern}*") for pattern in patterns) for name in modes}
            files = [{"path": name, "uploadMode": modes[name], "shouldIgnore": ignored[name]} for name in modes]
            return self.reply({"files": files})
        elif path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            return self.reply(
                {
                    "objects": [
                        one | {"actions": {"upload": {"href": f"{hub.url}/lfs/{one['oid']}"}}} for one in objects
                    ]
                }
            )
        elif found := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            lines = list(map(json.loads, body.splitlines()))
            if any(line["value"].get("path", "") == hub.rejected_file for line in lines):
                return self.reply({"error": "Rejected"}, 400)
            for line in lines:
                value = line["value"]
                if line["key"] == "deletedFile":
                    del hub.repos[found[1]][value["path"]]
                if line["key"] in ("file", "lfsFile"):
                    content = hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                    hub.repos[found[1]][value["path"]] = content
            hub.commits[found[1]].append(set(hub.repos[found[1]]))
            commit = self.revision(found[1])
            return self.reply({"commitUrl": f"{hub.url}/{found[1]}/commit/{commit}", "commitOid": commit})
        self.reply({})

    do_HEAD, do_PUT = do_GET, do_POST
