"""Asks the router for each worker ten times a second. Usage: client.py FILE_WITH_HOST WORKER...

Each line that it prints has the time of an answer, the worker, and its node or else "-".
"""

import os
import socket
import sys
import threading
import time
from pathlib import Path


def ask_forever(worker):
    while True:
        try:
            with socket.create_connection(
                (Path(sys.argv[1]).read_text().strip(), 8000), 3
            ) as router:
                router.sendall(f"{worker}\n".encode())
                _, node = router.recv(100).decode().split()
        except (OSError, ValueError):
            node = "-"
        os.write(1, f"{time.time()} {worker} {node}\n".encode())
        time.sleep(0.1)


for name in sys.argv[2:]:
    threading.Thread(target=ask_forever, args=(name,)).start()
