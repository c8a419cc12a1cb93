#include "client/preload/agent/accounting/allocation_tables.h"

#include <utility>

namespace mb::preload {

void BlockTable::Add(uint64_t name, Block block) {
  const std::lock_guard lock(mutex_);
  blocks_[name] = std::move(block);
}

std::optional<BlockTable::Block> BlockTable::Remove(uint64_t name) {
  const std::lock_guard lock(mutex_);
  auto node = blocks_.extract(name);
  if (node.empty()) return std::nullopt;
  return std::move(node.mapped());
}

void BlockTable::DropAllOf(const void* context) {
  const std::lock_guard lock(mutex_);
  std::erase_if(blocks_, [context](const auto& entry) { return entry.second.context == context; });
}

}  // namespace mb::preload
