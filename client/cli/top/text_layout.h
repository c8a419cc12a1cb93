#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// Text that must fit a width: lines, and tables of them.
namespace mb::cli::top {

enum class Style { kPlain, kTitle, kDim, kAlarm, kHeld, kCached, kUnmanaged };

// One line of exactly `width` columns. Whatever is added is made printable, so it may be anybody's
// text; what the locale cannot show becomes `\xNN`.
class FixedWidthLine {
 public:
  FixedWidthLine(size_t width, bool colour) : room_(width), colour_(colour) {}

  // Text that does not fit is cut, and ends in '~'.
  FixedWidthLine& Add(const std::string& text, Style style = Style::kPlain);
  // The same within exactly `width` columns.
  FixedWidthLine& AddPadded(const std::string& text, size_t width, bool right_aligned, Style style);
  size_t room() const { return room_; }
  std::string Finish(Style fill = Style::kPlain);

 private:
  std::string text_;
  size_t room_;
  bool colour_;
};

// A whole in parts, each with a character of its own so that it reads without colour.
struct Bar {
  uint64_t total_bytes = 0;
  uint64_t held = 0;
  uint64_t cached = 0;
  uint64_t unmanaged = 0;
  uint64_t guarantee = 0;  // A guarantee, drawn as '|' until it is used up.
};

struct Cell {
  std::string text;
  Style style = Style::kPlain;
  std::optional<Bar> bar;
};
using Row = std::vector<Cell>;

struct Column {
  std::string title;
  size_t min_width = 0;
  bool right_aligned = false;
  // When the width runs short, the columns with the highest rank go first. Rank 0 stays.
  int drop_priority = 0;
};

// The titles, then each row. Spare width goes to text that needs it, and then to bars.
std::vector<std::string> Tabulate(const std::vector<Column>& columns, const std::vector<Row>& rows,
                                  size_t width, bool colour);

}  // namespace mb::cli::top
