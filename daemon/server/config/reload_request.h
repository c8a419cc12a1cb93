#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"

// Implements `membrokerd --reload PID`: a reload whose outcome the caller learns. `systemctl
// reload` needs that, and SIGHUP cannot offer it.
//
// The caller queues a real-time signal whose value names an abstract socket of its own, and the
// daemon sends the outcome there. So the caller needs only the daemon's pid, which systemd knows
// wherever the socket is, and whoever may send SIGHUP may do this too.
namespace mb::server {

int ReloadRequestSignal();

// Makes the daemon with the pid `pid_text` reload, and waits for that. An error says why the
// reload was refused, or why it could not be asked for.
absl::Status RequestReload(const std::string& pid_text);

// The daemon's side. `caller` is the value that came with the signal. It never blocks.
void AnswerReloadRequest(int32_t caller, const absl::Status& outcome);

}  // namespace mb::server
