"""Downloads, from servers of the test's own."""

import http.server
import threading

import pytest

from tinsmith import fetch

SECRETS = {"Authorization": "Bearer made-up", "cookie": "a=b", "X-Api-Key": "made-up"}


@pytest.fixture
def serve(monkeypatch):
    """Starts a server that follows the dict `redirects`, and notes the headers that each path was asked with."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(redirects, seen):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                seen[self.path] = self.headers
                self.send_response(302 if self.path in redirects else 200)
                self.send_header("Location", redirects.get(self.path, ""))
                self.end_headers()
                self.wfile.write(b"weights")

        servers.append(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,)).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_credentials_stay_with_their_origin(serve, tmp_path):
    redirects, seen = {}, {}
    home, mirror = serve(redirects, seen), serve(redirects, seen)
    redirects |= {"/old": "/new", "/new": f"{mirror}/away", "/away": "/further", "/further": f"{home}/back"}
    assert fetch(f"{home}/old", tmp_path / "file", headers=SECRETS | {"Accept": "a/b"}).read_bytes() == b"weights"
    sent = {path: sum(name in headers for name in SECRETS) for path, headers in seen.items()}
    assert sent == {"/old": 3, "/new": 3, "/away": 0, "/further": 0, "/back": 0}
    assert (seen["/away"]["Accept"], seen["/away"]["User-Agent"]) == ("a/b", "tinsmith")
