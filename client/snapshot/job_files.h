#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "client/client.h"
#include "client/fork_guard.h"
#include "shm/messages.h"

namespace gradbus::client::snapshot {

// Returns a number that is not 0, and that no other process chooses.
uint64_t RandomId();

// A descriptor that a forked child closes, so that a data loader keeps no snapshot in memory.
struct HeldFile {
  explicit HeldFile(UniqueFd descriptor) : file(std::move(descriptor)) {}

  UniqueFd file;
  const ForkGuard guard{&file};
};

// This process's hold on the snapshot files that its daemon keeps for a job.
//
// It has its own descriptor of each, and hands them to the next daemon. So the files last as long
// as the daemon or any holder lives. One thread at a time may call it.
class JobFiles {
 public:
  // Borrows `client`. `job` names the job. With a `group` it keeps only that group's files.
  JobFiles(gradbus_client& client, const shm::HoldSnapshots& job, std::optional<uint64_t> group);
  JobFiles(const JobFiles&) = delete;
  JobFiles& operator=(const JobFiles&) = delete;
  ~JobFiles();

  const std::map<shm::SnapshotFileId, HeldFile>& all() const { return files_; }
  // Whether a launcher held the files at the last Synchronize().
  bool watched() const { return watched_; }

  // Sets how long the daemon may take to answer. The default is the client's timeout.
  void set_timeout(Milliseconds timeout) { timeout_ = timeout; }

  // Hands its files to the client's daemon if that is a new one, and then takes over its list.
  void Synchronize();

  // These three ask the daemon of the last Synchronize().
  void Add(const shm::SnapshotFileId& id, UniqueFd file);
  void Remove(const shm::SnapshotFileId& id);
  // Makes this a launcher's hold. Returns a socket that becomes readable when the list changes.
  UniqueFd Watch();

 private:
  template <class Message>
  shm::Packet Call(const shm::SnapshotFileId& id, int file = -1);

  gradbus_client& client_;
  shm::HoldSnapshots hold_;
  const std::optional<uint64_t> group_;
  std::atomic<Milliseconds> timeout_;
  std::shared_ptr<Connection> connection_;
  bool handed_over_ = false;  // Whether the daemon of `connection_` has been given all files.
  bool watched_ = false;
  std::map<shm::SnapshotFileId, HeldFile> files_;
};

}  // namespace gradbus::client::snapshot
