#pragma once

#include <cstddef>
#include <string_view>

namespace mb {

struct Character {
  char32_t code = 0;
  size_t length = 0;  // Zero for bytes that are not UTF-8.
};

// `text` must not be empty.
Character FirstCharacter(std::string_view text);

bool IsUtf8(std::string_view text);

}  // namespace mb
