"""Servers that bring bad news: EC2's metadata service, and a link that breaks in the middle of a reply."""

import contextlib
import http.server
import json
import select
import socket
import socketserver
import threading


class _InBackground:
    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def __enter__(self):
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class MetadataService(_InBackground, socketserver.ThreadingTCPServer):
    """IMDSv2 as AWS documents it. A client whose address is in `noticed` gets a spot interruption notice."""

    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _MetadataRequest)
        self.noticed, self.asked = set(), 0
        self.notice = json.dumps({"action": "terminate", "time": "2017-09-18T08:22:00Z"})

    def environment(self):
        endpoint = f"http://{self.server_address[0]}:{self.port}/"
        return {"AWS_EC2_METADATA_SERVICE_ENDPOINT": endpoint, "AWS_EC2_METADATA_DISABLED": "false"}


class _MetadataRequest(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        is_valid = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self._reply(200 if is_valid else 400, "a-token")

    def do_GET(self):
        self.server.asked += 1
        has_notice = (
            self.path == "/latest/meta-data/spot/instance-action" and self.client_address[0] in self.server.noticed
        )
        status = 401 if self.headers["X-aws-ec2-metadata-token"] != "a-token" else 200 if has_notice else 404
        self._reply(status, self.server.notice)

    def _reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode() if status == 200 else b"")

    def log_message(self, *_):
        pass


class CuttingProxy(_InBackground, socketserver.ThreadingTCPServer):
    """Passes TCP on. Each "cut" or "flip" in `pending` breaks one reply, at its byte `after_bytes`."""

    def __init__(self, address, target_port, after_bytes):
        super().__init__((address, 0), _Relay)
        self.target, self.after_bytes, self.pending = (address, target_port), after_bytes, []


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client, replied, damage = self.request, 0, None
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as server:
            while content := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if source is client:
                    replied = 0
                    server.sendall(content)
                    continue
                # Once for a connection, or the client's TLS alert would count as its next request.
                if not damage and 0 <= (at := self.server.after_bytes - replied) < len(content):
                    with contextlib.suppress(IndexError):
                        damage = self.server.pending.pop()
                    if damage == "cut":
                        return client.sendall(content[:at])
                    if damage == "flip":
                        content = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
                replied += len(content)
                client.sendall(content)
        return None
