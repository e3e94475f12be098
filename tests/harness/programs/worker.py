"""A synthetic inference worker. After its cold start, its first task answers each connection."""

import os
import socket
import sys
import time

COLD_START = 2  # seconds

if __name__ == "__main__":
    time.sleep(COLD_START)
    with socket.create_server(("", 8001 + int(os.environ["SLURM_PROCID"]))) as server:
        while True:
            with server.accept()[0] as client:
                client.sendall(f"{sys.argv[1]} {socket.gethostname()}\n".encode())
