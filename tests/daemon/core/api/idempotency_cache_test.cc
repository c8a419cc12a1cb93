#include "daemon/core/api/idempotency_cache.h"

#include <gtest/gtest.h>

#include <random>
#include <tuple>

namespace mb::core {
namespace {

using KeptReceipt = std::tuple<RequestId, Receipt::Kind, uint64_t, Bytes, Instant>;

KeptReceipt Flatten(RequestId id, const Receipt& receipt) {
  return {id, receipt.kind, receipt.subject, receipt.size, receipt.arrival};
}

TEST(IdempotencyCacheTest, KeepsTheLatestReceiptsWhole) {
  using enum Receipt::Kind;
  std::mt19937_64 random(1);
  IdempotencyCache cache;
  std::vector<KeptReceipt> expected;
  for (int step = 0; step < 2000; ++step) {
    const RequestId id{1 + random() % (2 * IdempotencyCache::kKept)};
    const Receipt receipt = std::array<Receipt, 5>{{{kDone},
                                                    {kDone, random()},
                                                    {kGrown, random(), Bytes(random())},
                                                    {kRefused, 0, {}, Instant(Duration(step))},
                                                    {kUndone}}}[random() % 5];
    const size_t known =
        std::erase_if(expected, [&](const KeptReceipt& old) { return std::get<0>(old) == id; });
    ASSERT_EQ(cache.Find(id).has_value(), known == 1);
    if (expected.size() == IdempotencyCache::kKept) expected.erase(expected.begin());
    expected.push_back(Flatten(id, receipt));
    cache.Keep(id, receipt);

    std::vector<KeptReceipt> kept;
    cache.ForEach([&](RequestId each, const Receipt& its) { kept.push_back(Flatten(each, its)); });
    ASSERT_EQ(kept, expected);
    const KeptReceipt& any = expected[random() % expected.size()];
    ASSERT_EQ(Flatten(std::get<0>(any), cache.Find(std::get<0>(any)).value()), any);
  }
}

}  // namespace
}  // namespace mb::core
