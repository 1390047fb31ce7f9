"""As much of the Hub as the real `huggingface_hub` client needs, on a loopback port."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, READ_TOKEN, NARROW_TOKEN = "hf_test", "hf_read", "hf_narrow"  # the last is fine-grained, and cannot write


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # "user/name" or "datasets/user/name" -> {path: bytes}
        self.commits = []  # (repo, paths)
        self.branches = []  # of each commit
        self.revisions = []  # those that downloads asked for
        self.private = set()
        self.sdks = {}
        self.failing = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/validate-yaml":
            licence = re.search(r"license: (.*)", json.loads(body)["content"])
            known = not licence or licence[1] in ("unknown", "mit", "apache-2.0")
            return self.reply({}) if known else self.reply({"errors": [{"message": "not a valid licence"}]}, 400)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        role = {TOKEN: "write", READ_TOKEN: "read", NARROW_TOKEN: "fineGrained"}.get(token)
        signed_in = role is not None
        if signed_in and role != "write" and re.search("/(create|preupload|commit|branch)(/|$)", path):
            return self.reply({"error": "Forbidden: this token cannot write"}, 403)
        if path == "/api/whoami-v2":
            user = {"name": "me", "auth": {"accessToken": {"role": role}}}
            return self.reply(user) if signed_in else self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            if not signed_in:
                return self.reply({"error": "Invalid credentials"}, 401)
            request = json.loads(body)
            repo = {"dataset": "datasets/", "space": "spaces/"}.get(
                request.get("type"), ""
            ) + f"{request['organization']}/{request['name']}"
            if repo not in hub.repos and (request.get("private") or request.get("visibility") == "private"):
                hub.private.add(repo)
            hub.repos.setdefault(repo, {})
            hub.sdks[repo] = request.get("sdk")
            return self.reply({"url": f"{hub.url}/{repo}"})
        found = re.fullmatch(
            r"(?:/api)?(?:/models)?/((?:datasets/|spaces/)?[^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path
        )
        if not found or found[1] not in hub.repos or (found[1] in hub.private and not signed_in):
            return self.reply({"error": "not found"}, 404, X_Error_Code="RepoNotFound")
        repo, action, revision, name = found.groups()
        files = hub.repos[repo]
        sha = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        if action in (None, "revision"):
            siblings = [{"rfilename": file} for file in files]
            facts = {"id": "/".join(repo.split("/")[-2:]), "sha": sha, "private": repo in hub.private}
            return self.reply(facts | {"siblings": siblings})
        if action == "branch":  # all branches share their files
            return self.reply({})
        if action == "preupload":
            asked = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in asked]}
            )
        if action == "commit":
            return self.reply({"error": "on fire"}, 500) if hub.failing else self.commit(repo, revision, body)
        if action in ("tree", "paths-info"):
            return self.list_files(files, name, "recursive=true" in self.path.lower() or action == "paths-info")
        if action == "resolve" and name in files:
            hub.revisions.append(revision)
            commit = revision if len(revision) == 40 else sha
            return self.reply(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', X_Repo_Commit=commit)
        return self.reply({"error": "not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)

    def list_files(self, files, folder, recursive):
        inside = [file for file in files if file.startswith(f"{folder}/" if folder else "")]
        if folder and not inside:
            return self.reply({"error": "not found"}, 404, X_Error_Code="EntryNotFound")
        entries = [
            {"type": "directory", "path": top, "oid": "0"}
            for top in {f.split("/")[0] for f in inside if "/" in f} - {folder}
        ]
        for file in inside:
            if recursive or file.count("/") == bool(folder):
                oid = hashlib.sha1(files[file]).hexdigest()
                entries.append({"type": "file", "path": file, "size": len(files[file]), "oid": oid})
        return self.reply(entries)

    def commit(self, repo, branch, body):
        files, written = self.server.repos[repo], []
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                written.append(line["value"]["path"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        self.server.commits.append((repo, written))
        self.server.branches.append(branch)
        self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{'1' * 40}", "commitOid": "1" * 40})

    do_GET = do_HEAD = do_POST = route
