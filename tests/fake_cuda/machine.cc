#include "tests/fake_cuda/machine.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <system_error>

#include "tests/fake_cuda/machine_tables.h"

namespace mb::fake_cuda {
namespace {

void Require(bool done, const std::string& action) {
  if (!done) throw std::system_error(errno, std::generic_category(), action);
}

// Processes of every user share the machine.
UniqueFd CreateSharedFile(const std::string& path, uint64_t size) {
  UniqueFd file(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  Require(
      file && fchmod(file.get(), 0666) == 0 && ftruncate(file.get(), static_cast<off_t>(size)) == 0,
      "creating " + path);
  return file;
}

flock ByteLock(size_t row) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(row), .l_len = 1};
}

}  // namespace

std::array<unsigned char, 16> UuidBytes(int device) {
  std::string digits = UuidText(device).substr(std::strlen("GPU-"));
  std::erase(digits, '-');
  std::array<unsigned char, 16> bytes{};
  for (size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = static_cast<unsigned char>(std::stoi(digits.substr(2 * i, 2), nullptr, 16));
  }
  return bytes;
}

std::string UuidText(int device) {
  if (const char* given = std::getenv(kUuidVariable); given != nullptr && device == 0) return given;
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), "GPU-fa4e%04x-0000-0000-0000-%012x", device, device);
  return text.data();
}

Machine::Machine(std::string folder, UniqueFd file)
    : folder_(std::move(folder)),
      file_(std::move(file)),
      tables_(static_cast<Tables*>(
          mmap(nullptr, sizeof(Tables), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0))) {
  Require(tables_ != MAP_FAILED, "mapping the machine in " + folder_);
}

Machine::~Machine() { munmap(tables_, sizeof(Tables)); }

std::unique_ptr<Machine> Machine::Create(const std::string& folder,
                                         const std::vector<Bytes>& devices, Bytes context) {
  Require(chmod(folder.c_str(), 0777) == 0, "sharing " + folder);
  std::unique_ptr<Machine> machine(
      new Machine(folder, CreateSharedFile(folder + "/machine", sizeof(Tables))));
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&machine->tables_->mutex, &attributes);
  machine->tables_->context_size = context;
  for (const Bytes size : devices) machine->tables_->devices.Add() = size;
  return machine;
}

Machine* Machine::Join(const std::string& folder) {
  UniqueFd file(open((folder + "/machine").c_str(), O_RDWR | O_CLOEXEC));
  if (!file) return nullptr;
  auto* machine = new Machine(folder, std::move(file));
  const Lock lock(machine->tables_);
  machine->self_ = machine->tables_->processes.size;
  Tables::Process& process = machine->tables_->processes.Add();
  process.pid = getpid();
  process.alive = true;
  flock byte = ByteLock(machine->self_);
  Require(fcntl(machine->file_.get(), F_SETLK, &byte) == 0, "joining the machine in " + folder);
  return machine;
}

int Machine::devices() const { return static_cast<int>(tables_->devices.size); }

Bytes Machine::Total(int device) const { return tables_->devices.rows.at(device); }

std::string Machine::PathOf(uint64_t id) const { return folder_ + "/" + std::to_string(id); }

UniqueFd Machine::OpenFile(uint64_t id) const {
  return UniqueFd(open(PathOf(id).c_str(), O_RDWR | O_CLOEXEC));
}

// An exported descriptor holds a lock on the file, and its offset is the allocation's id.
UniqueFd Machine::Export(uint64_t id) {
  UniqueFd file = OpenFile(id);
  flock byte = ByteLock(0);
  byte.l_type = F_RDLCK;
  if (fcntl(file.get(), F_OFD_SETLK, &byte) != 0) return {};
  lseek(file.get(), static_cast<off_t>(id), SEEK_SET);
  return file;
}

bool Machine::HasDescriptor(uint64_t id) const {
  flock byte = ByteLock(0);
  return fcntl(OpenFile(id).get(), F_OFD_GETLK, &byte) == 0 && byte.l_type != F_UNLCK;
}

std::optional<Allocation> Machine::ImportExported(int descriptor) {
  const auto id = static_cast<uint64_t>(lseek(descriptor, 0, SEEK_CUR));
  const Lock lock(tables_);
  for (const Tables::Hold& hold : tables_->holds) {
    if (hold.allocation.id != id) continue;
    tables_->holds.Add() = {hold.allocation, self_, /*owner=*/false, /*counted=*/false};
    return hold.allocation;
  }
  return std::nullopt;
}

void Machine::Sweep() {
  for (size_t index = tables_->holds.size; index-- > 0;) {
    const Tables::Hold& hold = tables_->holds.rows[index];
    if (hold.process == Tables::kDescriptors && !HasDescriptor(hold.allocation.id)) DropHold(index);
  }
  for (size_t row = 0; row < tables_->processes.size; ++row) {
    Tables::Process& process = tables_->processes.rows[row];
    if (!process.alive) continue;
    // Unlike F_GETLK, this also sees the caller's own lock.
    flock byte = ByteLock(row);
    Require(fcntl(file_.get(), F_OFD_GETLK, &byte) == 0, "looking for dead processes");
    if (byte.l_type != F_UNLCK) continue;
    for (size_t index = tables_->holds.size; index-- > 0;) {
      if (tables_->holds.rows[index].process == row) DropHold(index);
    }
    process.has_context = {};
    process.alive = false;
  }
}

void Machine::DropHold(size_t index) {
  const Tables::Hold dropped = tables_->holds.rows[index];
  tables_->holds.Remove(index);
  if (!dropped.counted) return;
  for (Tables::Hold& hold : tables_->holds) {
    if (hold.allocation.id != dropped.allocation.id) continue;
    hold.counted = true;
    return;
  }
  if (HasDescriptor(dropped.allocation.id)) {
    tables_->holds.Add() = {dropped.allocation, Tables::kDescriptors, /*owner=*/false,
                            /*counted=*/true};
  } else {
    unlink(PathOf(dropped.allocation.id).c_str());
  }
}

Bytes Machine::UsedLocked(int device) const {
  Bytes used;
  for (const Tables::Process& process : tables_->processes) {
    if (process.has_context.at(device)) used += tables_->context_size;
  }
  for (const Tables::Hold& hold : tables_->holds) {
    if (hold.counted && hold.allocation.device == device) used += hold.allocation.size;
  }
  return used;
}

Bytes Machine::Used(int device) {
  const Lock lock(tables_);
  Sweep();
  return UsedLocked(device);
}

size_t Machine::Allocations() {
  const Lock lock(tables_);
  Sweep();
  return std::count_if(tables_->holds.begin(), tables_->holds.end(),
                       [](const Tables::Hold& hold) { return hold.counted; });
}

// The kernel gives a lock's owner by its pid in the caller's namespace, or 0 if it has none there.
pid_t Machine::PidOf(size_t row) const {
  flock byte = ByteLock(row);
  Require(fcntl(file_.get(), F_OFD_GETLK, &byte) == 0, "looking up a process");
  return byte.l_type != F_UNLCK && byte.l_pid > 0 ? byte.l_pid : tables_->processes.rows[row].pid;
}

std::map<pid_t, Bytes> Machine::UsedByProcess(int device) {
  const Lock lock(tables_);
  Sweep();
  std::map<size_t, Bytes> by_row;
  for (size_t row = 0; row < tables_->processes.size; ++row) {
    if (tables_->processes.rows[row].has_context.at(device)) by_row[row] += tables_->context_size;
  }
  for (const Tables::Hold& hold : tables_->holds) {
    if (hold.owner && hold.allocation.device == device)
      by_row[hold.process] += hold.allocation.size;
  }
  std::map<pid_t, Bytes> used;
  for (const auto& [row, size] : by_row) used[PidOf(row)] += size;
  return used;
}

bool Machine::CreateContext(int device) {
  const Lock lock(tables_);
  Sweep();
  if (UsedLocked(device) + tables_->context_size > Total(device)) return false;
  tables_->processes.rows[self_].has_context.at(device) = true;
  return true;
}

void Machine::DestroyContext(int device) {
  const Lock lock(tables_);
  tables_->processes.rows[self_].has_context.at(device) = false;
}

std::optional<Allocation> Machine::Allocate(int device, Bytes size) {
  const Lock lock(tables_);
  Sweep();
  const Bytes kept_back = tables_->hardware.at(device).kept_back;
  if (UsedLocked(device) + size + kept_back > Total(device)) return std::nullopt;
  const Allocation allocation{.id = ++tables_->last_id, .device = device, .size = size};
  CreateSharedFile(PathOf(allocation.id), size.count());
  tables_->holds.Add() = {allocation, self_, /*owner=*/true, /*counted=*/true};
  return allocation;
}

std::optional<Allocation> Machine::Import(uint64_t id) {
  const Lock lock(tables_);
  Sweep();
  for (const Tables::Hold& hold : tables_->holds) {
    if (hold.allocation.id != id || !hold.owner) continue;
    tables_->holds.Add() = {hold.allocation, self_, /*owner=*/false, /*counted=*/false};
    return hold.allocation;
  }
  return std::nullopt;
}

void Machine::Release(uint64_t id) {
  const Lock lock(tables_);
  for (size_t index = tables_->holds.size; index-- > 0;) {
    const Tables::Hold& hold = tables_->holds.rows[index];
    if (hold.allocation.id == id && hold.process == self_) return DropHold(index);
  }
}

}  // namespace mb::fake_cuda
