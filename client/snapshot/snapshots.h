#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "client/client.h"
#include "client/snapshot/agreement.h"
#include "client/snapshot/buffer.h"
#include "client/snapshot/catalog.h"
#include "client/snapshot/job_files.h"
#include "client/snapshot/writer.h"

namespace gradbus::client::snapshot {

// Implements the gradbus_snapshot_ functions for one rank of one group, in all its generations.
//
// A rank writes its commits to two slots in turn. It overwrites a slot only once the commit in the
// other is confirmed, which means that every rank has said that its files are finished. So whatever
// moment a rank dies or freezes at, one commit is whole and nobody is about to write it.
//
// Any thread may call it, but only WaitForCopies() may run beside another call.
class Snapshots {
 public:
  // Borrows `group`, whose join was `join`.
  Snapshots(gradbus_group& group, const shm::Join& join);

  std::optional<int64_t> Agree();
  void Commit(int64_t step, const gradbus_buffer* buffers, size_t count);
  void Wait();
  void WaitForCopies();
  uint64_t SizeOf(std::string_view name);
  void Restore(const gradbus_buffer* buffers, size_t count);
  void Discard();
  void SetInterruptCheck(int (*check)()) { interrupted_ = check; }

 private:
  // The rank's own file and then the mirrors that it holds.
  using Slot = std::vector<std::shared_ptr<File>>;
  // The agreed commit, as this node holds it.
  struct Restorable {
    snapshot::Commit commit;
    int former_rank = 0;
    Catalog catalog;
    FileMap files;
  };

  std::unique_lock<std::mutex> Enter();
  bool Interrupted() const;
  // Begins a collective call on `group`.
  Peers PeersOf(std::shared_ptr<Group> group);
  // Returns the current generation, and throws unless the ranks have agreed in it.
  std::shared_ptr<Group> AgreedGeneration() const;
  void AwaitLauncher();
  FileMap MapFiles(const FileMap& mapped) const;
  std::shared_ptr<File> CreateFile(uint64_t bytes);
  File& PrepareFile(Slot& slot, size_t index, uint64_t bytes);
  void Repair(const std::shared_ptr<Group>& group, const Agreement& agreement, FileMap& files);
  void RollBack(const Agreement& agreement, const FileMap& files, std::span<const uint64_t> in_use);
  // Waits for the writer's thread, and returns its error if it had one.
  std::exception_ptr FinishWriter(Peers& peers);
  void Confirm(Peers& peers);
  const Entry& FindBuffer(std::string_view name) const;

  gradbus_group& group_;
  const shm::HoldSnapshots job_;
  const uint64_t group_hash_;
  std::atomic<int (*)()> interrupted_ = nullptr;

  std::mutex copied_mutex_;
  std::shared_future<void> copied_;

  std::mutex mutex_;  // Guards the rest. The writer's thread also uses the files and the slots.
  JobFiles files_;
  bool files_changed_ = false;  // Whether the other ranks have yet to hear of a change.
  std::array<Slot, 2> slots_;
  size_t newest_slot_ = 0;
  // Files of the agreed commit that are in nobody's slots. The next confirmed commit frees them.
  std::vector<shm::SnapshotFileId> inherited_;
  History history_;
  uint32_t generation_ = 0;  // That of the last agreement.
  Nodes nodes_;
  std::optional<int64_t> last_step_;
  std::optional<Restorable> restorable_;
  bool unconfirmed_ = false;
  std::optional<Writer> writer_;
};

}  // namespace gradbus::client::snapshot
