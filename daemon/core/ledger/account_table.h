#pragma once

#include <cstdint>
#include <vector>

#include "daemon/core/ledger/account.h"
#include "daemon/core/ledger/account_indexer.h"

// Lets an algorithm keep its own data about each account of the ledger, outside Account. Every
// account has a small, dense index, so a look-up in an AccountTable is one array access.
namespace mb::core {

// One `Entry` for each account. A new account's entry starts as `Entry{}`.
// Opening an account may move the entries, so do not keep a reference to one across that.
template <typename Entry>
class AccountTable final : private AccountIndexer::Table {
 public:
  explicit AccountTable(AccountIndexer& indexer) : indexer_(indexer) { indexer.AddTable(*this); }
  AccountTable(const AccountTable&) = delete;
  AccountTable& operator=(const AccountTable&) = delete;
  ~AccountTable() override { indexer_.RemoveTable(*this); }

  Entry& operator[](const Account& account) { return entries_[account.index()]; }
  const Entry& operator[](const Account& account) const { return entries_[account.index()]; }

 private:
  void Reset(uint32_t index) override {
    if (index >= entries_.size()) entries_.resize(index + 1);
    entries_[index] = Entry{};
  }

  AccountIndexer& indexer_;
  std::vector<Entry> entries_;
};

}  // namespace mb::core
