"""Prints a server's resident memory over 1,000 chats, eight at a time, of which half are dropped on the way.

Usage: python tools/server_memory.py MODEL
"""

import http.client
import json
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

ROUNDS, CHATS_IN_ROUND, CLIENTS = 10, 100, 8


def chat(address: str, number: int) -> None:
    """By turns: a whole reply, a whole stream, a stream that is dropped, and a client that leaves before any reply."""
    draw, kind = random.Random(number), number % 4
    text = " ".join(str(draw.randrange(1000)) for _ in range(draw.randint(1, 12)))
    body = {
        "messages": [{"role": "user", "content": text}],
        "stream": kind in (1, 2),
        "max_tokens": 8 if kind < 2 else 400,
    }
    connection = http.client.HTTPConnection(address)
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    if kind == 3:
        time.sleep(draw.random() / 50)
    else:
        with connection.getresponse() as response:
            if response.status != 200:
                sys.exit(response.read().decode())
            response.read(600 if kind == 2 else None)
    connection.close()


def is_busy(address: str) -> bool:
    connection = http.client.HTTPConnection(address)
    connection.request("GET", "/health")
    return any(json.load(connection.getresponse()).values())


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    command = [sys.executable, "-m", "tinsmith.llm", sys.argv[1], "--serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as clients:
        try:
            address = urlsplit(
                next(line for line in server.stderr or [] if line.startswith("serving")).split()[-1]
            ).netloc
            for start in range(0, ROUNDS * CHATS_IN_ROUND, CHATS_IN_ROUND):
                list(clients.map(partial(chat, address), range(start, start + CHATS_IN_ROUND)))
                while is_busy(address):
                    time.sleep(0.05)
                kilobytes = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]
                print(f"{start + CHATS_IN_ROUND:5} chats: {int(kilobytes) / 1024:.1f} MiB", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
