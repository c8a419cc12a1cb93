"""A process of some user that speaks the wire API: one JSON line out for each line in.

usage: wire_actor.py STUB_FOLDER SOCKET UID [GID...]
It runs under the system's Python, which has gRPC and Protocol Buffers.
"""

import importlib
import json
import os
import socket
import sys
from typing import Any

import grpc

sys.path.append(sys.argv[1])
JSON_FORMAT = importlib.import_module("google.protobuf.json_format")
MODULES = [importlib.import_module(f"membroker.v1.{n}_pb2") for n in ("admin", "broker", "shared")]
MESSAGES = {name: value for module in MODULES for name, value in vars(module).items()}
METHODS = {
    method.name: method
    for module in MODULES
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
PATIENCE = 60


class Actor:
    def __init__(self, path: str) -> None:
        self.connect(path)
        self.calls: list[Any] = []
        self.sockets: list[socket.socket] = []

    def connect(self, path: str, compression: str = "NoCompression") -> None:
        self.path = path
        self.channel = grpc.insecure_channel(
            f"unix:{path}", [("grpc.use_local_subchannel_pool", 1)], grpc.Compression[compression]
        )

    def start(self, method: str, request: dict[str, Any]) -> int:
        about = METHODS[method]
        kind = self.channel.unary_stream if about.server_streaming else self.channel.unary_unary
        stub = kind(
            f"/{about.containing_service.full_name}/{method}",
            lambda message: message.SerializeToString(),
            MESSAGES[about.output_type.name].FromString,
        )
        message = JSON_FORMAT.ParseDict(request, MESSAGES[about.input_type.name]())
        begin = stub if about.server_streaming else stub.future
        self.calls.append((about.server_streaming, begin(message, timeout=PATIENCE)))
        return len(self.calls) - 1

    def next(self, call: int) -> dict[str, Any]:
        streams, open_call = self.calls[call]
        try:
            reply = next(open_call) if streams else open_call.result()
        except StopIteration:
            return {"code": "ENDED", "message": ""}
        except grpc.RpcError:
            return {"code": open_call.code().name, "message": open_call.details()}
        return dict(JSON_FORMAT.MessageToDict(reply, preserving_proto_field_name=True))

    def repeat(self, method: str, request: dict[str, Any], most: int) -> dict[str, Any]:
        """Until the first error, to which it adds how many calls went well."""
        for count in range(most):
            if "code" in (answer := self.next(self.start(method, request))):
                return {**answer, "count": count}
        return {"code": "OK", "count": most}

    def hoard(self, count: int) -> None:
        for _ in range(count):
            self.sockets.append(socket.socket(socket.AF_UNIX))
            self.sockets[-1].connect(self.path)

    def release(self) -> None:
        while self.sockets:
            self.sockets.pop().close()

    def ignore_tickets(self, ticket: int, connections: int) -> None:
        """Asks for a descriptor again and again, and reads none."""
        for _ in range(connections):
            line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            line.connect(self.path + ".fd")
            self.sockets.append(line)
            for _ in range(200):
                line.send(ticket.to_bytes(8, sys.byteorder))


def main() -> None:
    uid, *groups = map(int, sys.argv[3:])
    if uid != os.getuid():
        os.setgroups(groups)
        os.setgid(uid)
        os.setuid(uid)
    actor = Actor(sys.argv[2])
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(actor, name)(*arguments)), flush=True)


main()
