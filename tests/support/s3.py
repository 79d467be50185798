"""A real S3 server on loopback, behind a relay that counts requests and can make them fail."""

import contextlib
import functools
import http.client
import http.server
import json
import socket
import subprocess
import threading

from support import eventually, program

KEY, SECRET = "paceline", "paceline-test"
_PORT_FLAGS = [
    f"-{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")
]


def _free_ports(count):
    with contextlib.ExitStack() as cleanup:
        held = [cleanup.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


@contextlib.contextmanager
def seaweedfs(folder):
    """Run SeaweedFS, and yield its S3 port. It may hold up a write in its first 15 s."""
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    for _ in range(3):  # Another process may take a port before the server does.
        ports = _free_ports(len(_PORT_FLAGS))
        server = _start(folder, ports)
        try:
            if eventually(functools.partial(_state_of, server, ports), timeout=180) == "listening":
                yield ports[0]
                return
        finally:
            server.kill()
            server.wait()
    raise AssertionError((folder / "log").read_text())


def _start(folder, ports):
    command = [
        *(program("weed"), "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
        *("-volume.max=32", "-volume.minFreeSpace=0", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *(f"{flag}={port}" for flag, port in zip(_PORT_FLAGS, ports, strict=True)),
    ]
    with open(folder / "log", "wb") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


def _state_of(server, ports):
    if server.poll() is not None:
        return "ended"
    with socket.socket() as probe:
        return "listening" if probe.connect_ex(("127.0.0.1", ports[0])) == 0 else None


def make_bucket(name):
    """Make a bucket, and wait until it takes data: the server listens before it has volumes."""
    import s3fs

    def takes_data():
        with contextlib.suppress(OSError):
            s3fs.S3FileSystem().pipe_file(f"{name}/probe", bytes(1 << 20))
            return True
        return False

    s3fs.S3FileSystem().mkdir(name)
    eventually(takes_data, timeout=180)


class Relay(http.server.ThreadingHTTPServer):
    """Passes requests on to a port of this machine.

    Attributes:
        requests: The method, path and size of the reply of each so far.
        faults: What the next GETs meet, one each: a status, or "cut" for half a reply.
        before_reply: If set, it is called with no arguments before each reply.
    """

    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream = port
        self.requests, self.faults, self.before_reply = [], [], None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def gets(self):
        """Return the size of each reply with a file's content."""
        return [size for method, path, size in self.requests if method == "GET" and "?" not in path]

    def environment(self):
        """Return the variables that lead an S3 client here, and nowhere else."""
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_MAX_ATTEMPTS": "1",  # So that the retries seen are not botocore's.
            "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        }

    def handle_error(self, request, client_address):
        """A client may hang up on what it had asked for ahead."""


class _Forward(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        relay = self.server
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", relay.upstream)) as server:
            server.request(self.command, self.path, sent, dict(self.headers))
            reply = server.getresponse()
            status, headers, body = reply.status, dict(reply.headers), reply.read()
        fault = relay.faults.pop(0) if relay.faults and self.command == "GET" else None
        if isinstance(fault, int):
            status, headers, body = fault, {}, b""
        relay.requests.append((self.command, self.path, len(body)))
        if relay.before_reply:
            relay.before_reply()
        headers.pop("Transfer-Encoding", None)
        headers.setdefault("Content-Length", len(body))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        self.close_connection |= fault == "cut"

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = forward
