#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>

#include "membroker/client.hpp"
#include "tests/support/test_daemon.h"

namespace mb::test {

// The fixture of the adapters' tests: a client of a daemon on the host backend, where any address
// serves as a stream.
class AdapterTest : public testing::Test {
 protected:
  void* stream(size_t number) { return &labels_.at(number); }
  static void* LegacyStream() { return reinterpret_cast<void*>(uintptr_t{1}); }
  static void* PerThreadStream() { return reinterpret_cast<void*>(uintptr_t{2}); }
  // Whether the daemon eventually lists exactly `count` clients.
  bool HasClients(size_t count) const {
    return Eventually([&] { return daemon_.Device().clients.size() == count; });
  }

  TestDaemon daemon_;
  membroker::Client client_ = membroker::Client::Connect({.socket = daemon_.socket()});

 private:
  std::array<char, 4096> labels_{};
};

}  // namespace mb::test
