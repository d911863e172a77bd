"""A server on loopback that answers the real clients of Hugging Face and ModelScope."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_loopback"


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history = {}  # by data set: its files at each commit, the newest last
        self.gated = set()
        self.most_listed = 1000  # files, in a data set's summary
        self.requests, self.downloads = [], []
        self.models = {}

    def publish(self, name, files):
        files = {path: content.encode() if isinstance(content, str) else content for path, content in files.items()}
        self.history.setdefault(name, []).append(files)
        return commit_of(files)

    def files(self, name, revision):
        versions = self.history.get(name, [])
        by_revision = {commit_of(files): files for files in versions}
        return versions[-1] if versions and revision in ("main", "master", None) else by_revision.get(revision)

    def variables(self, folder):
        """For a process that is to know no other hub."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder / "huggingface"),
            "HF_HUB_CACHE": str(folder / "huggingface/hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "MODELSCOPE_ENDPOINT": self.url,
            "MODELSCOPE_CACHE": str(folder / "modelscope"),
            "MODELSCOPE_HOME": str(folder / "modelscope-home"),
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
            "XDG_CACHE_HOME": str(folder / "cache"),
        }


@contextlib.contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def route(self):
        address = urlsplit(self.path)
        self.query = {name: values[0] for name, values in parse_qs(address.query).items()}
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(address.path)
        name = r"([^/]+/[^/]+)"
        for pattern, method in {
            rf"/api/v1/datasets/{name}/repo/tree": self.modelscope_tree,
            rf"/api/v1/datasets/{name}/repo": self.modelscope_file,
            rf"/api/datasets/{name}/tree/(\w+)": self.tree,
            rf"/api/datasets/{name}(?:/revision/(.+))?": self.data_set,
            rf"/datasets/{name}/resolve/([^/]+)/(.+)": self.file,
            "/api/repos/create": self.create,
            "/api/validate-yaml": lambda: self.answer({}),
            rf"/api/models/{name}/preupload/main": self.before_upload,
            rf"/api/models/{name}/commit/main": self.commit,
            rf"/api/models/{name}(?:/revision/main)?": self.model,
        }.items():
            if found := re.fullmatch(pattern, unquote(address.path)):
                return method(*found.groups())
        return self.answer({}, 404)

    do_GET = do_HEAD = do_POST = route

    @property
    def has_token(self):
        return TOKEN in self.headers.get("Authorization", "") + self.headers.get("Cookie", "")

    def data_set(self, name, revision):
        if (files := self.server.files(name, revision)) is None:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        listed = [{"rfilename": path, "size": len(content)} for path, content in files.items()]
        return self.answer({"id": name, "sha": commit_of(files), "siblings": listed[: self.server.most_listed]})

    def tree(self, name, revision):
        files = self.server.files(name, revision).items()
        self.answer([{"type": "file", "path": path, "size": len(content), "oid": "0"} for path, content in files])

    def file(self, name, revision, path):
        if name in self.server.gated and not self.has_token:
            return self.answer({}, 401, X_Error_Code="GatedRepo")
        files = self.server.files(name, revision)
        self.server.downloads += [path] * (self.command == "GET")
        return self.answer(files[path], X_Repo_Commit=commit_of(files), ETag=hashlib.sha1(files[path]).hexdigest())

    def modelscope_tree(self, name):
        if (files := self.server.files(name, self.query["Revision"])) is None:
            return self.answer({"Message": "not found"}, 404)
        listed = [
            {"Path": path, "Type": "blob", "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
            for path, content in files.items()
        ]
        return self.answer({"Data": {"Files": listed}})

    def modelscope_file(self, name):
        if name in self.server.gated and not self.has_token:
            return self.answer({"Message": "no permission"}, 403)
        self.server.downloads += [self.query["FilePath"]] * (self.command == "GET")
        return self.answer(self.server.files(name, self.query["Revision"])[self.query["FilePath"]])

    def create(self):
        if not self.has_token:
            return self.answer({}, 401)
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        is_private = bool(asked.get("private") or asked.get("visibility") == "private")
        status = 409 if name in self.server.models else 200
        self.server.models.setdefault(name, {"private": is_private, "files": {}})
        return self.answer({"url": f"{self.server.url}/{name}"}, status)

    def model(self, name):
        if not self.has_token:
            return self.answer({}, 401)
        return self.answer({"id": name, "private": self.server.models[name]["private"]})

    def before_upload(self, name):
        files = json.loads(self.body)["files"]
        self.answer({"files": [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in files]})

    def commit(self, name):
        files = [line["value"] for line in map(json.loads, self.body.splitlines()) if line["key"] == "file"]
        self.server.models[name]["files"] |= {one["path"]: base64.b64decode(one["content"]) for one in files}
        self.answer({"commitUrl": f"{self.server.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})
