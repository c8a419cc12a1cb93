#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// The library's protobuf messages. generate.py writes a class for each, over the header-only
// protozero. Protobuf's own runtime cannot be used: distributions ship it only in forms that a
// shared object cannot link privately, and its shared library clashes with a program's own copy.
namespace mb::messages {

// Unlike protoc's classes, these drop unknown fields, and `add_x()` may move the earlier items.
class Message {
 public:
  virtual ~Message() = default;

  // Such as "membroker.v1.FreeRequest".
  virtual std::string GetTypeName() const = 0;
  virtual void Clear() = 0;

  std::string SerializeAsString() const;
  // False if `bytes` are malformed.
  bool ParseFromString(std::string_view bytes);

  // Appends the fields to `out`.
  virtual void WriteFields(std::string& out) const = 0;
  // Merges the fields of `in` into this message. Throws a protozero::exception if it is malformed.
  virtual void ReadFields(std::string_view in) = 0;
};

// An absent field reads as zero or empty.
template <typename T>
const T& ValueOrEmpty(const std::optional<T>& field) {
  // Never destroyed, since the library's threads run until the process has ended.
  static const T* const empty = new T();
  return field ? *field : *empty;
}

}  // namespace mb::messages
