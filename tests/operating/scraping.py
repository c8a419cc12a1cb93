"""Reading a private daemon's metrics."""

import contextlib
import http.client
import re

from rig import PATIENCE, Node


class Scrape:
    def __init__(self, text: str) -> None:
        self.text = text
        self.samples = [
            (name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value))
            for name, labels, value in re.findall(r"^(\w+)(\S*) (\S+)$", text, re.MULTILINE)
        ]

    def __call__(self, metric: str, **wanted: object) -> float:
        """The sum of the series of membroker_`metric` with these labels. There must be one."""
        found = [
            value
            for name, labels, value in self.samples
            if name == f"membroker_{metric}" and all(labels[k] == str(v) for k, v in wanted.items())
        ]
        assert found, (metric, wanted)
        return sum(found)

    def values(self, metric: str, label: str) -> set[str]:
        return {labels[label] for name, labels, _ in self.samples if name == f"membroker_{metric}"}

    def series(self) -> set[str]:
        return {f"{name}{labels}" for name, labels, _ in self.samples}


def serve(node: Node, config: str = "", *flags: str) -> None:
    """Starts the daemon with metrics on a port of the system's choosing."""
    if "--host-devices" in flags:
        at = node.flags.index("--host-devices")
        del node.flags[at : at + 2]
    node.flags += [*flags, "--metrics", "127.0.0.1:0"]
    node.start(config)


def port_of(node: Node) -> int:
    return int(re.findall(r"serving metrics at http://\S+:(\d+)/metrics", node.log())[-1])


def fetch(port: int, path: str, method: str = "GET") -> tuple[int, str]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def get(node: Node, path: str, method: str = "GET") -> tuple[int, str]:
    return fetch(port_of(node), path, method)


def scrape(node: Node) -> Scrape:
    status, text = get(node, "/metrics")
    assert status == 200, text
    return Scrape(text)
