// The table in which a Router (see router.hpp) looks up the heap member that serves a stream. Not
// for direct use.

#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "membroker/heap.hpp"

namespace membroker::detail {

// A hash table from CUDA streams to members.
// Ownership: an entry lasts as long as the table, and is reused for another stream once it is
// removed.
// Threads: any. A lookup takes no lock, and writes only to its own stream's entry.
class StreamTable {
 public:
  struct alignas(64) Entry {
    std::atomic<uintptr_t> key = kNoStream;
    std::atomic<uint32_t> users = 0;  // The pins that exist.
    bool taken = false;               // In use by some stream. Guarded by the table's lock.
    Entry* next = nullptr;
    std::shared_ptr<const Heap> heap;
    Member member;
  };

  struct Unpin {
    void operator()(Entry* entry) const { entry->users.fetch_sub(1, std::memory_order_release); }
  };
  // Keeps the entry from being removed.
  using Pin = std::unique_ptr<Entry, Unpin>;

  // Null if the stream has no entry.
  Pin Find(void* stream) const {
    const uintptr_t key = KeyOf(stream);
    for (Entry* entry = buckets_[BucketOf(key)]; entry != nullptr; entry = entry->next) {
      if (entry->key != key) continue;
      ++entry->users;
      Pin pin(entry);
      // Either this sees a removal that has begun, or Remove sees the pin.
      if (entry->key == key) return pin;
    }
    return nullptr;
  }

  // Attaches `stream` to `heap`. Throws if the stream has an entry already.
  Entry* Add(void* stream, std::shared_ptr<const Heap> heap, const MemberOptions& options) {
    const std::lock_guard lock(mutex_);
    if (Find(stream)) {
      throw Error(MEMBROKER_ERROR_FAILED_PRECONDITION,
                  "the stream already has a route; detach that one first");
    }
    std::atomic<Entry*>& bucket = buckets_[BucketOf(KeyOf(stream))];
    Entry* entry = bucket;
    while (entry != nullptr && entry->taken) entry = entry->next;
    if (entry == nullptr) {
      entry = &entries_.emplace_back();
      entry->next = bucket;
      bucket = entry;
    }
    entry->member = heap->Attach(stream, options);
    entry->heap = std::move(heap);
    entry->taken = true;
    entry->key = KeyOf(stream);
    return entry;
  }

  // Waits until no thread has the entry pinned, and detaches its member.
  void Remove(Entry& entry) {
    entry.key = kNoStream;
    while (entry.users != 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
    entry.member.Detach();
    entry.heap.reset();
    const std::lock_guard lock(mutex_);
    entry.taken = false;
  }

 private:
  static constexpr uintptr_t kNoStream = UINTPTR_MAX;
  static constexpr unsigned kBucketBits = 10;

  // Null and cudaStreamLegacy, which is 1, are the same stream.
  static uintptr_t KeyOf(void* stream) {
    return stream == nullptr ? 1 : reinterpret_cast<uintptr_t>(stream);
  }
  static size_t BucketOf(uint64_t key) { return (key * 0x9e3779b97f4a7c15) >> (64 - kBucketBits); }

  std::array<std::atomic<Entry*>, size_t{1} << kBucketBits> buckets_{};
  std::mutex mutex_;
  std::deque<Entry> entries_;
};

}  // namespace membroker::detail
