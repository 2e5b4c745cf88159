"""MLflow's real server, a stand-in for W&B's, and a record of every request that they get."""

import contextlib
import gzip
import http.client
import http.server
import json
import os
import signal
import socket
import subprocess
import sys
from typing import NamedTuple

import aws
from support import wait_until
from unreliable import _InBackground


class Request(NamedTuple):
    path: str
    headers: str
    body: bytes


class Recorder(_InBackground, http.server.ThreadingHTTPServer):
    """Keeps each request, and replies with the status and the content of `answer(method, path, body)`."""

    def __init__(self, answer, address="127.0.0.1"):
        super().__init__((address, 0), _Recorded)
        self.answer, self.requests = answer, []
        self.url = f"http://{address}:{self.server_address[1]}"

    def everything(self):
        return "\n".join(f"{each.path}\n{each.headers}\n{each.body.decode(errors='replace')}" for each in self.requests)


class _Recorded(http.server.BaseHTTPRequestHandler):
    def _serve(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.requests.append(Request(self.path, str(self.headers), body))
        status, content = self.server.answer(self.command, self.path, body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = _serve

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mlflow_server(folder, recording_at="127.0.0.1"):
    """Runs `mlflow server` on loopback, and yields the recorder that passes requests on to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def pass_on(method, path, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            return reply.status, reply.read()

    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=folder, env=os.environ | settings, start_new_session=True) as server:
        try:
            wait_until(lambda: server.poll() is not None or aws.accepts("127.0.0.1", port), pause=0.1)
            assert server.poll() is None
            with Recorder(pass_on, recording_at) as recorder:
                yield recorder
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@contextlib.contextmanager
def wandb_server():
    """Says yes to all that W&B's client asks, for an account that has chosen to save code."""

    def answer(method, path, body):
        if path != "/graphql":
            return 200, b"{}"
        request = json.loads(body)
        asked = request.get("variables") or {}
        viewer = {"id": "1", "entity": "team", "username": "someone", "flags": '{"code_saving_enabled": true}'}
        project = {"id": "1", "name": "tests", "entity": {"id": "1", "name": "team"}}
        run = {"id": "1", "name": asked.get("name"), "displayName": "run", "project": project}
        files = [{"name": name, "uploadUrl": f"{recorder.url}/upload/{name}"} for name in asked.get("files", ())]
        replies = {
            "viewer": viewer | {"teams": {"edges": []}},
            "serverInfo": {"features": []},
            "upsertBucket": {"bucket": run, "inserted": True},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files},
        }
        data = {name: reply for name, reply in replies.items() if name in request["query"]}
        return 200, json.dumps({"data": data}).encode()

    with Recorder(answer) as recorder:
        yield recorder
