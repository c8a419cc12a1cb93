#pragma once

#include <vector>

#include "daemon/core/api/journal_records.h"
#include "daemon/core/api/messages.h"

// The interface through which the core, which does no I/O itself, acts on the rest of the daemon.
namespace mb::core {

// What came of writing the whole journal anew.
struct RewriteResult {
  bool written = true;
  absl::Status problem;  // Why it was not written, or why the state must not grow any more.
};

// The core's only way of acting on anything outside itself: answering calls, recording events,
// calling the driver and writing the journal. The server implements it, and so do the tests. No
// method may call back into the core.
class Effects {
 public:
  virtual ~Effects() = default;

  // Every CallId given to the core gets exactly one answer, at once or later.
  virtual void Reply(CallId call, Answer answer) = 0;
  // Writes an event to the activity ring or the failure ring.
  virtual void Record(RingKind ring, const Event& event) = 0;
  // Sends a client a notice that it did not ask for.
  virtual void Notify(ClientId client, const Notice& notice) = 0;

  // Create and Release must run in the order given, for each device: the core hands out the room
  // of a released segment at once, relying on that.

  // Allocates the segments, all or none, then calls Broker::OnCreated. Without any, it only marks
  // that the releases before it are done.
  virtual void Create(DeviceIndex device, OrderId order, const std::vector<NewSegment>& segments,
                      Backing backing) = 0;
  // Frees the memory under `key`, then calls Broker::OnReleased. It may follow a Create that is
  // still under way; if that fails, or the memory is an earlier daemon's, the result is OK.
  virtual void Release(DeviceIndex device, ChargeId key) = 0;

  // Takes a reading that starts after this call, then calls Broker::OnSample with `asked` set.
  virtual void Sample(DeviceIndex device) = 0;

  // These two write the journal, from Broker::Restore on. Each takes all of the records or none.

  // Adds one event's changes. If it returns false, Rewrite follows.
  virtual bool Append(const std::vector<core::Record>& /*changes*/) { return true; }
  // Replaces all that was written. After a problem it is called again until there is none.
  virtual RewriteResult Rewrite(RecordSource /*state*/) { return {}; }
};

}  // namespace mb::core
