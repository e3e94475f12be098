"""A synthetic router. It passes a request to the worker that it names. Usage: router.py FOLDER."""

import contextlib
import socket
import socketserver
import sys
from pathlib import Path


class Request(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            host = Path(sys.argv[1], self.rfile.readline().decode().strip()).read_text().strip()
            with socket.create_connection((host, 8001), timeout=1) as worker:
                self.wfile.write(worker.recv(100))


socketserver.ThreadingTCPServer.allow_reuse_address = True
socketserver.ThreadingTCPServer(("", 8000), Request).serve_forever()
