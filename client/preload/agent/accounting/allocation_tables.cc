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

void HandleTable::AddReference(uint64_t handle, Memory memory) {
  if (!memory) return;
  const std::lock_guard lock(mutex_);
  References& references = handles_[handle];
  if (references.memory != memory) references = {std::move(memory)};
  ++references.count;
}

HandleTable::Memory HandleTable::RemoveReference(uint64_t handle) {
  const std::lock_guard lock(mutex_);
  const auto found = handles_.find(handle);
  if (found == handles_.end()) return nullptr;
  Memory memory = found->second.memory;
  if (--found->second.count == 0) handles_.erase(found);
  return memory;
}

HandleTable::Memory HandleTable::OfHandle(uint64_t handle) {
  const std::lock_guard lock(mutex_);
  const auto found = handles_.find(handle);
  return found == handles_.end() ? nullptr : found->second.memory;
}

void HandleTable::AddMapping(Mapping mapping) {
  if (!mapping.memory) return;
  const std::lock_guard lock(mutex_);
  const uint64_t address = mapping.address;
  mappings_[address] = std::move(mapping);
}

std::vector<HandleTable::Mapping> HandleTable::RemoveMappings(uint64_t address, uint64_t size) {
  const std::lock_guard lock(mutex_);
  std::vector<Mapping> removed;
  auto at = mappings_.lower_bound(address);
  for (; at != mappings_.end() && at->first - address < size; at = mappings_.erase(at)) {
    removed.push_back(std::move(at->second));
  }
  return removed;
}

HandleTable::Memory HandleTable::AtAddress(uint64_t address) {
  const std::lock_guard lock(mutex_);
  auto at = mappings_.upper_bound(address);
  if (at == mappings_.begin()) return nullptr;
  const Mapping& mapping = (--at)->second;
  return address - mapping.address < mapping.size ? mapping.memory : nullptr;
}

}  // namespace mb::preload
