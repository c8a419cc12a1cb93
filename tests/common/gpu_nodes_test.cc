#include "common/os/gpu_nodes.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>

#include "tests/support/temp_dir.h"

namespace mb::test {
namespace {

// A node with three GPUs, whose device files are numbered in another order than their addresses.
class GpuNodesTest : public testing::Test {
 protected:
  GpuNodesTest() {
    for (const auto& [address, minor] :
         {std::pair("0000:0a:00.0", "2"), std::pair("0000:81:00.0", "0"),
          std::pair("0001:02:00.0", "1")}) {
      Write(std::string("sys/bus/pci/drivers/nvidia/") + address);
      Write(std::string("proc/driver/nvidia/gpus/") + address + "/information",
            std::string("Model: \t\t H100\nGPU UUID: \t GPU-m") + minor + "\nDevice Minor: \t " +
                minor + "\n");
      Write(std::string("dev/nvidia") + minor);
    }
    for (const char* other :
         {"dev/nvidiactl", "dev/nvidia-uvm", "sys/bus/pci/drivers/nvidia/bind"}) {
      Write(other);
    }
  }
  void Write(const std::string& name, const std::string& text = "") const {
    std::filesystem::create_directories(std::filesystem::path(root_.Path(name)).parent_path());
    root_.Write(name, text);
  }
  // The file is listed but cannot be used, even by root, as under a device cgroup.
  void Deny(const std::string& name) const {
    unlink(root_.Path(name).c_str());
    ASSERT_EQ(symlink("nowhere", root_.Path(name).c_str()), 0);
  }
  std::string Name() const { return ReachableGpusName(root_.path()); }
  std::vector<std::string> Uuids() const { return ReachableGpuUuids(root_.path()); }

  const TempDir root_;
};

TEST_F(GpuNodesTest, AWholeNodeHasNoNameAndItsGpusGoByAddress) {
  EXPECT_EQ(Name(), "");
  EXPECT_EQ(Uuids(), (std::vector<std::string>{"GPU-m2", "GPU-m0", "GPU-m1"}));
}

TEST_F(GpuNodesTest, ADeviceCgroupOrAContainerLeavesSomeOut) {
  Deny("dev/nvidia0");
  EXPECT_EQ(Name(), "gpus-1-2");
  EXPECT_EQ(Uuids(), (std::vector<std::string>{"GPU-m2", "GPU-m1"}));
  for (const char* name : {"dev/nvidia0", "dev/nvidia2"}) unlink(root_.Path(name).c_str());
  EXPECT_EQ(Name(), "gpus-1");
}

TEST_F(GpuNodesTest, InstancesOfTheSameGpusAreToldApartByAShortName) {
  for (int node = 1; node < 40; ++node) Write("dev/nvidia-caps/nvidia-cap" + std::to_string(node));
  Deny("dev/nvidia-caps/nvidia-cap1");
  EXPECT_EQ(Name(), "");
  Deny("dev/nvidia-caps/nvidia-cap12");
  const std::string without_one = Name();
  Deny("dev/nvidia-caps/nvidia-cap21");
  EXPECT_NE(without_one, "");
  EXPECT_NE(Name(), without_one);
  EXPECT_LE(Name().size(), 40);
}

TEST_F(GpuNodesTest, AListThatLacksAReachableGpuIsNoList) {
  Write("dev/nvidia3");
  EXPECT_TRUE(Uuids().empty());
}

}  // namespace
}  // namespace mb::test
