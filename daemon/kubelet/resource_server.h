#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "daemon/kubelet/container_libraries.h"
#include "daemon/kubelet/reconciler.h"

// The gRPC server through which the kubelet calls the device plugin.
namespace mb::kubelet {

// What the plugin gives every container besides its domain: the shim, and access to the GPU.
struct ContainerSetup {
  ContainerLibraries libraries;
  std::string cdi_kind;  // Empty if the GPU is asked for by NVIDIA_VISIBLE_DEVICES.
};

// The DevicePlugin gRPC server for one Kubernetes resource, such as membroker.io/gpu-memory, on a
// socket in the kubelet's folder of device plugins. It lists the resource's units, and passes the
// kubelet's Allocate and PreStartContainer calls to the Reconciler.
// Ownership: borrows the reconciler and the setup.
// Threads: one at a time; the kubelet's calls run on gRPC's threads.
class ResourceServer {
 public:
  // Whether each unit is healthy, by its id.
  using UnitHealth = std::map<std::string, bool>;

  static std::unique_ptr<ResourceServer> Create(const std::string& kubelet_folder,
                                                const std::string& resource, Reconciler& reconciler,
                                                const ContainerSetup& setup);

  // Removes the socket.
  virtual ~ResourceServer() = default;

  virtual void Advertise(const UnitHealth& units) = 0;

  // Starts serving and registers with the kubelet, unless it has, and again if the kubelet has
  // restarted. Returns OK while the kubelet watches the units.
  virtual absl::Status EnsureRegistered() = 0;
};

}  // namespace mb::kubelet
