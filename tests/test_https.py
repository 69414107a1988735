"""HTTPS, through Python's own TLS."""

import http.client
import json
import socket
import ssl
import subprocess
import urllib.request

import pytest

from conftest import SMOLLM


@pytest.mark.hub
def test_only_a_client_with_a_trusted_certificate_is_served(serve, tmp_path):
    for name in ["server", "client", "stranger"]:
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
        extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        command = f"openssl req -x509 {key} -subj /CN={name} {extensions} -out {name}.pem"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    files = {"--ssl-certfile": "server.pem", "--ssl-keyfile": "server.key", "--ssl-ca-certs": "client.pem"}
    flags = [f"{flag}={tmp_path / file}" for flag, file in files.items()]

    def stream(port, name):
        context = ssl.create_default_context(cafile=tmp_path / "server.pem")
        if name:
            context.load_cert_chain(tmp_path / f"{name}.pem", tmp_path / f"{name}.key")
        body = json.dumps({"prompt": "Hi", "max_tokens": 2, "stream": True}).encode()
        with urllib.request.urlopen(f"https://127.0.0.1:{port}/v1/completions", body, 60, context=context) as reply:
            return reply.read()

    with serve(SMOLLM, *flags, "--ssl-cert-reqs", 2) as server, socket.create_connection(("127.0.0.1", server.port)):
        # That connection never starts its handshake.
        assert stream(server.port, "client").endswith(b"data: [DONE]\n\n")
        for name in [None, "stranger"]:
            with pytest.raises(OSError):
                stream(server.port, name)
        with pytest.raises((OSError, http.client.HTTPException)):
            server.get("/health")
