"""A Hugging Face Hub on loopback, with as much of its API as the `kernels` clients use.

    with LocalHub() as hub:
        hub.publish("kernels-community/flash-attn3", "v1", [OLDER_EXACT, STABLE_ABI])
        subprocess.run(command, env=hub.environment(tmp_path, client="0.14.1"))

The clients read their settings at import, so they belong in child processes.
"""

import base64
import contextlib
import hashlib
import json
import os
import platform
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import lanes

KERNEL = (Path(__file__).parent / "hub_kernel.py").read_text()

_SYSTEM = f"{platform.machine().replace('arm64', 'aarch64')}-{platform.system().lower()}"
STABLE_ABI = f"torch-stable-abi29-cpu-{_SYSTEM}"
OLDER_EXACT = f"torch28-cxx11-cpu-{_SYSTEM}"
ANY_TORCH = "torch-cpu"

OLD_CLIENTS = ("0.14.1", "0.15.2", "0.16.1")
INSTALLED = None


def client_folder(version):
    """Returns a folder with that release of kernels, to put on PYTHONPATH."""
    companion = ["kernels-data==0.16.2"] if version < "0.17" else []
    return lanes.overlay(f"kernels-{version}", f"kernels=={version}", *companion)


class LocalHub:
    """`faults` maps a pattern in a request's path to what goes wrong there.

    That is an HTTP status, bytes to answer with, or one of: "page" (a login page), "stall",
    "reset", "cut" (half the body), "trickle" (a slow body), "garble" (other bytes of that length).
    A list holds one fault, or None, for each request in turn, and its last one stays.
    """

    def __init__(self, trusted=("kernels-community",)):
        self.trusted = set(trusted)
        self.users = set()  # accounts that are no organisation
        self.faults = {}
        self.requests = []
        self.branches = {}  # repository -> branch -> commit
        self.trees = {}  # (repository, commit) -> path -> bytes
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def publish(self, repository, branch, builds, files=None, metadata=None, root=None):
        """Move `branch` to a new commit, which is returned. Every build holds the same `files`."""
        files = {path: text.encode() for path, text in (files or {"__init__.py": KERNEL}).items()}
        tree = {path: text.encode() for path, text in (root or {"README.md": "A kernel."}).items()}
        identity = (repository, branch, builds, files, metadata, root)
        commit = hashlib.sha1(repr(identity).encode()).hexdigest()
        for build in builds:
            described = _metadata(repository, branch, commit, build, files) | (metadata or {})
            for path, content in {**files, "metadata.json": json.dumps(described).encode()}.items():
                tree[f"build/{build}/{path}"] = content
        self.trees[repository, commit] = tree
        self.branches.setdefault(repository, {})[branch] = commit
        return commit

    def environment(self, home, client=INSTALLED, **settings):
        """Returns the environment of a child that sees only this Hub and caches in `home`."""
        steering = re.compile(r"HF_|HUGGING|HOTSHOE_|.*KERNELS|.*_PROXY$", re.IGNORECASE)
        kept = {name: value for name, value in os.environ.items() if not steering.match(name)}
        path = [str(client_folder(client)) if client else "", os.environ.get("PYTHONPATH", "")]
        return kept | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            **settings,
        }


def _metadata(repository, branch, commit, build, files):
    name = repository.partition("/")[2]
    hashes = {path: hashlib.sha256(content).digest() for path, content in files.items()}
    return {
        "name": name,
        "id": re.sub(r"\W", "_", f"_{name}_{build}_{commit[:7]}"),
        "version": int(branch[1:]) if branch[1:].isdigit() else 0,
        "license": "Apache-2.0",
        "python-depends": [],
        "backend": {"type": "cuda" if "-cu" in build else "cpu"},
        "digest": {
            "algorithm": "sha256",
            "files": {path: base64.b64encode(digest).decode() for path, digest in hashes.items()},
        },
    }


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def _large_file(path, content):
    """The Hub keeps libraries outside git, and names them by their SHA-256."""
    if not path.endswith(".so"):
        return {}
    return {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}


class _Handler(BaseHTTPRequestHandler):
    _ROUTE = re.compile(
        r"(?:/api)?/kernels/(?P<repository>[^/]+/[^/]+)/(?P<action>refs|tree|revision|resolve)"
        r"(?:/(?P<revision>[^/]+))?(?:/(?P<path>.*))?"
    )

    def do_GET(self):
        hub = self.server.hub
        url = urlsplit(self.path)
        hub.requests.append(url.path)
        self.fault = next((f for part, f in hub.faults.items() if re.search(part, url.path)), None)
        if isinstance(self.fault, list):
            self.fault = self.fault.pop(0) if len(self.fault) > 1 else self.fault[0]
        if isinstance(self.fault, bytes):
            return self._send(self.fault)
        if self.fault == "reset":
            return self.connection.shutdown(socket.SHUT_RDWR)
        if isinstance(self.fault, int):
            return self._send({"error": "a fault"}, self.fault)
        if self.fault == "stall":
            return hub.closing.wait()
        if self.fault == "page":
            return self._send(b"<html>Sign in to this network</html>")
        if found := re.fullmatch(r"/api/(organizations|users)/([^/]+)/overview", url.path):
            kind, name = found.groups()
            if (kind == "users") != (name in hub.users):
                return self._send({"error": "no such account"}, 404)
            trust = {"trustedKernelPublisher": True} if name in hub.trusted else {}
            return self._send({"user": name} if kind == "users" else {"name": name, **trust})
        route = self._ROUTE.fullmatch(url.path)
        if route is None or route["repository"] not in hub.branches:
            return self._missing("RepoNotFound")
        return self._serve(hub, route, parse_qs(url.query))

    do_HEAD = do_GET  # noqa: N815

    def _serve(self, hub, route, query):
        repository, path = route["repository"], unquote(route["path"] or "")
        branches = hub.branches[repository]
        if route["action"] == "refs":
            listed = [
                {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit}
                for name, commit in branches.items()
            ]
            return self._send({"branches": listed, "tags": [], "converts": []})
        revision = unquote(route["revision"]).removeprefix("refs/heads/")
        revision = branches.get(revision, revision)
        commits = [c for owner, c in hub.trees if owner == repository and c.startswith(revision)]
        if not commits:
            return self._missing("RevisionNotFound")
        commit, tree = commits[0], hub.trees[repository, commits[0]]
        if route["action"] == "revision":
            return self._send({"id": repository, "sha": commit})
        if route["action"] == "tree":
            recursive = query.get("recursive", [""])[0].lower() == "true"
            entries = _entries(tree, path, recursive)
            return self._send(entries) if entries else self._missing("EntryNotFound")
        if path not in tree:
            return self._missing("EntryNotFound")
        etag = _large_file(path, tree[path]).get("oid") or _blob_id(tree[path])
        return self._send(tree[path], ETag=f'"{etag}"', X_Repo_Commit=commit)

    def _missing(self, code):
        self._send({"error": code}, 404, X_Error_Code=code)

    def _send(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(OSError):  # the client has given up
                self._write(content)

    def _write(self, content):
        if self.fault == "trickle":
            for byte in content:
                self.wfile.write(bytes([byte]))
                self.server.hub.closing.wait(0.2)
        elif self.fault == "garble":
            self.wfile.write(content[::-1])
        else:
            self.wfile.write(content[: len(content) // 2] if self.fault == "cut" else content)

    def log_message(self, *arguments):
        pass


def _entries(tree, folder, recursive):
    prefix = f"{folder}/" if folder else ""
    entries = {}
    for path, content in tree.items():
        if path.startswith(prefix):
            first, nested, _ = path.removeprefix(prefix).partition("/")
            if nested and not recursive:
                entries[first] = {"type": "directory", "path": prefix + first, "oid": "0" * 40}
            else:
                size, oid = len(content), _blob_id(content)
                entries[path] = {"type": "file", "path": path, "size": size, "oid": oid}
                if large := _large_file(path, content):
                    entries[path] |= {"oid": "1" * 40, "lfs": large}  # the id of a pointer
    return list(entries.values())
