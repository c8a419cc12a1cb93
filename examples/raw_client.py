"""A whole client without libmembroker: stubs from the .proto files, grpcio and the CUDA runtime."""

import ctypes
import os

import grpc

from membroker.v1 import broker_pb2 as api
from membroker.v1.broker_pb2_grpc import BrokerStub


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_char * 64),)


def cuda(function: str, *arguments: object) -> None:
    if error := ctypes.CDLL("libcudart.so")[function](*arguments):
        raise SystemExit(f"{function} failed with CUDA error {error}")


socket = os.environ.get("MEMBROKER_SOCKET", "/run/membroker/broker.sock")
broker = BrokerStub(grpc.insecure_channel(f"unix:{socket}"))
client = broker.Attach(api.AttachRequest())
sent = os.urandom(4 << 20)
answer = broker.Allocate(api.AllocateRequest(client_id=client.client_id, size_bytes=len(sent)))
if answer.HasField("refusal"):
    raise SystemExit(answer.refusal.message)
segment = answer.grant.segments[0]
if not segment.ipc_handle:
    raise SystemExit("this example needs a daemon with the cuda backend")

os.environ["CUDA_VISIBLE_DEVICES"] = client.devices[answer.grant.device].uuid
handle = IpcHandle.from_buffer_copy(segment.ipc_handle)
memory, size = ctypes.c_void_p(), ctypes.c_size_t(len(sent))
received = ctypes.create_string_buffer(len(sent))
cuda("cudaSetDevice", 0)
cuda("cudaIpcOpenMemHandle", ctypes.byref(memory), handle, 1)  # With lazy peer access.
cuda("cudaMemcpy", memory, sent, size, 1)  # Host to device.
cuda("cudaMemcpy", received, memory, size, 2)  # Device to host.
cuda("cudaIpcCloseMemHandle", memory)
broker.Free(api.FreeRequest(client_id=client.client_id, ids=[segment.id], unmapped=True))
if received.raw != sent:
    raise SystemExit("the memory did not keep what was written")
print(f"wrote and verified {len(sent)} bytes of segment {segment.id}")
