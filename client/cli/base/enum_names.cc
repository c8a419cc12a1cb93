#include "client/cli/base/enum_names.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "membroker/v1/usage.pb.h"

namespace mb::cli {

std::string EnumName(const google::protobuf::EnumDescriptor& type, int number) {
  const google::protobuf::EnumValueDescriptor* value = type.FindValueByNumber(number);
  if (number == 0 || value == nullptr) {
    return absl::StrCat("unknown(", static_cast<uint32_t>(number), ")");
  }
  // Every enum starts with PREFIX_UNSPECIFIED.
  const size_t prefix = type.value(0)->name().rfind('_') + 1;
  std::string name = absl::AsciiStrToLower(value->name().substr(prefix));
  if (&type == membroker::v1::PoolPolicy_descriptor()) {
    std::replace(name.begin(), name.end(), '_', '-');
  }
  return name;
}

}  // namespace mb::cli
