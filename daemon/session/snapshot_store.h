#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>

#include "base/unique_fd.h"
#include "daemon/session/quotas.h"
#include "daemon/session/unmapper.h"
#include "shm/messages.h"

namespace gradbus::session {

// Keeps the memfds in which the ranks of each job store their snapshots, so that they outlive the
// ranks. It never reads or maps them. Only the event loop calls it.
class SnapshotStore {
 public:
  class Hold;

  // Borrows both.
  SnapshotStore(QuotaTracker& tracker, Unmapper& unmapper)
      : tracker_(tracker), unmapper_(unmapper) {}

 private:
  class File {
   public:
    File(SnapshotStore& store, uint32_t user, UniqueFd file);
    ~File() { unmapper_.Drop(std::move(file_)); }

    int get() const { return file_.get(); }

   private:
    Unmapper& unmapper_;
    UniqueFd file_;
    const QuotaTracker::Charge descriptor_;
    const QuotaTracker::Charge bytes_;
  };
  struct Job {
    std::map<shm::SnapshotFileId, File> files;
    std::list<Hold*> holds;
  };

  QuotaTracker& tracker_;
  Unmapper& unmapper_;
  // By secret. It is hashed, so that the time of a search tells a stranger nothing of the secrets.
  std::unordered_map<std::string, Job> jobs_;
};

// One client's access to the files of the job whose secret it knows. They go with the last hold.
class SnapshotStore::Hold {
 public:
  // Borrows `store`. Files that are added through this hold count against the quota of `user`.
  Hold(SnapshotStore& store, std::string secret, uint32_t user);
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold();

  // Does nothing if the job has that file already.
  void Add(const shm::SnapshotFileId& id, UniqueFd file);
  void Remove(const shm::SnapshotFileId& id);
  // Returns the file's descriptor, or -1.
  int Find(const shm::SnapshotFileId& id) const;
  shm::SnapshotFiles List(const shm::SnapshotFileId& after) const;
  // Makes this a launcher's hold. Returns a socket that becomes readable when the files change.
  UniqueFd Watch();

 private:
  void NotifyWatchers() const;

  SnapshotStore& store_;
  const std::string secret_;
  const uint32_t user_;
  const QuotaTracker::Charge watcher_charge_;
  Job& job_;
  UniqueFd watcher_;
};

}  // namespace gradbus::session
