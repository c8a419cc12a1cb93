#include "client/messages/message.h"

#include <protozero/exception.hpp>

namespace mb::messages {

std::string Message::SerializeAsString() const {
  std::string bytes;
  WriteFields(bytes);
  return bytes;
}

bool Message::ParseFromString(std::string_view bytes) {
  Clear();
  try {
    ReadFields(bytes);
    return true;
  } catch (const protozero::exception&) {
    return false;
  }
}

}  // namespace mb::messages
