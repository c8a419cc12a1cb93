#pragma once

#include <cstdint>
#include <vector>

namespace mb::core {

// Gives each Account a small, dense index, which is the account's place in every AccountTable.
// Indexes are reused, so the indexer resets that place in all tables whenever it hands one out.
// Ownership: must outlive every account and every table that uses it.
class AccountIndexer {
 public:
  // What the indexer needs of an AccountTable.
  class Table {
   public:
    virtual ~Table() = default;
    virtual void Reset(uint32_t index) = 0;
  };

  uint32_t Allocate() {
    if (unused_.empty()) unused_.push_back(count_++);
    const uint32_t index = unused_.back();
    unused_.pop_back();
    for (Table* table : tables_) table->Reset(index);
    return index;
  }
  void Free(uint32_t index) { unused_.push_back(index); }

  void AddTable(Table& table) {
    tables_.push_back(&table);
    for (uint32_t index = 0; index < count_; ++index) table.Reset(index);
  }
  void RemoveTable(Table& table) { std::erase(tables_, &table); }

 private:
  uint32_t count_ = 0;
  std::vector<uint32_t> unused_;
  std::vector<Table*> tables_;
};

}  // namespace mb::core
