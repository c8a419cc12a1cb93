// Uses libmembroker, and a gRPC, a protobuf and an Abseil of its own that are much newer than ours.
// library_test.py compiles it.

#include <google/protobuf/struct.pb.h>
#include <grpcpp/grpcpp.h>

#include <chrono>
#include <membroker/membroker.hpp>

#include "use_cuda.h"

int main() {
  const auto client = membroker::Client::Connect({});

  // The daemon is a gRPC server that is at hand.
  const auto channel = grpc::CreateChannel(std::string("unix:") + getenv("MEMBROKER_SOCKET"),
                                           grpc::InsecureChannelCredentials());
  const auto deadline = std::chrono::system_clock::now() + std::chrono::minutes(1);
  printf("gRPC connects: %d\n", channel->WaitForConnected(deadline));

  google::protobuf::Value value;
  value.set_string_value("text");
  printf("protobuf writes: %zu\n", value.SerializeAsString().size());

  printf("membroker grants: %zu\n", static_cast<size_t>(client.Allocate(2 << 20).size()));
  UseCuda();
}
