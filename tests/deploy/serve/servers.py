"""Real servers for the tests, started here on 127.0.0.1."""

import http.client
import json
import socket
import threading
from contextlib import closing, contextmanager

import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from acclimate.deploy.operating_point import OperatingPoint
from acclimate.deploy.requests import JSON
from acclimate.deploy.serve.app import Connection, build_app
from acclimate.deploy.serve.service import Options

ROW = {"age": 71, "dose": 0.5, "ward": "north"}


class Client:
    def __init__(self, port):
        self.port = port

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, method, path, body=None, **headers):
        with self.connect() as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def post(self, body, kind=JSON, **headers):
        content = json.dumps(body) if isinstance(body, dict) else body
        status, text = self.ask(
            "POST", "/invocations", content, **{"Content-Type": kind}, **headers
        )
        return status, json.loads(text)

    def status(self):
        return json.loads(self.ask("GET", "/status")[1])

    def metrics(self):
        families = text_string_to_metric_families(self.ask("GET", "/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {(one.name, *one.labels.values()): one.value for one in samples}


def options_for(run, watch=None):
    plain = {"model": "delivered", "point": OperatingPoint(), "probabilities": False}
    return Options(run=run, most_body_bytes=500_000, watch=watch, **plain)


@contextmanager
def served(options):
    config = uvicorn.Config(
        build_app(options, options.endpoint()), http=Connection, log_config=None
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        (thread := threading.Thread(target=server.run, args=([listening],))).start()
        try:
            yield Client(listening.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
