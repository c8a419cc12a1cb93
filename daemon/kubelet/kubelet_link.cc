#include "daemon/kubelet/kubelet_link.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/ascii.h"
#include "api/pod_resources.grpc.pb.h"
#include "daemon/kubelet/caller.h"
#include "daemon/kubelet/folders.h"

namespace mb::kubelet {
namespace {

// Kubernetes allows nothing else, but these names go into domains' names and the file of leases.
std::string Plain(std::string name) {
  std::replace_if(
      name.begin(), name.end(), [](char c) { return !absl::ascii_isalnum(c) && c != '.'; }, '-');
  return name;
}

class GrpcKubeletLink final : public KubeletLink {
 public:
  explicit GrpcKubeletLink(const std::string& socket) : lister_("the kubelet", socket) {}

  absl::StatusOr<Listing> List() override {
    MB_ASSIGN_OR_RETURN(const auto list, lister_.Call(&::v1::PodResourcesLister::Stub::List, {}));
    Listing listing;
    for (const auto& pod : list.pods()) {
      const std::string name = Plain(pod.namespace_name()) + "_" + Plain(pod.name());
      listing.pods.insert(name);
      for (const auto& container : pod.containers()) {
        std::map<std::string, Units> by_resource;
        for (const auto& devices : container.devices()) {
          for (const std::string& id : devices.ids()) {
            if (IsUnit(id)) by_resource[devices.resource()].insert(id);
          }
        }
        for (auto& [resource, units] : by_resource) {
          listing.holders.push_back({name, Plain(container.name()), std::move(units)});
        }
      }
    }
    return listing;
  }

 private:
  Caller<::v1::PodResourcesLister> lister_;
};

}  // namespace

std::unique_ptr<KubeletLink> KubeletLink::Create(const std::string& kubelet_folder) {
  return std::make_unique<GrpcKubeletLink>(JoinPath(kubelet_folder, "pod-resources/kubelet.sock"));
}

}  // namespace mb::kubelet
