#pragma once

#include <cstddef>
#include <string_view>

// Decoding and validating UTF-8.
namespace mb {

struct Character {
  char32_t code = 0;
  size_t length = 0;  // In bytes. Zero if the bytes are not valid UTF-8.
};

// Decodes the first character of `text`, which must not be empty.
Character FirstCharacter(std::string_view text);

bool IsUtf8(std::string_view text);

}  // namespace mb
