#include "daemon/session/snapshot_store.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

#include "daemon/session/refusal.h"
#include "shm/segment.h"

namespace gradbus::session {

SnapshotStore::File::File(SnapshotStore& store, uint32_t user, UniqueFd file)
    : unmapper_(store.unmapper_),
      file_(std::move(file)),
      descriptor_(store.tracker_, user, Resource::kDescriptors, 1),
      bytes_(store.tracker_, user, Resource::kMappedBytes, shm::SealedSize(file_.get())) {}

SnapshotStore::Hold::Hold(SnapshotStore& store, std::string secret, uint32_t user)
    : store_(store),
      secret_(std::move(secret)),
      user_(user),
      watcher_charge_(store.tracker_, user, Resource::kDescriptors, 1),
      job_(store.jobs_[secret_]) {
  job_.holds.push_back(this);
}

SnapshotStore::Hold::~Hold() {
  job_.holds.remove(this);
  if (job_.holds.empty()) store_.jobs_.erase(secret_);
}

void SnapshotStore::Hold::Add(const shm::SnapshotFileId& id, UniqueFd file) {
  if (job_.files.try_emplace(id, store_, user_, std::move(file)).second) NotifyWatchers();
}

void SnapshotStore::Hold::Remove(const shm::SnapshotFileId& id) {
  if (job_.files.erase(id) != 0) NotifyWatchers();
}

int SnapshotStore::Hold::Find(const shm::SnapshotFileId& id) const {
  const auto found = job_.files.find(id);
  return found != job_.files.end() ? found->second.get() : -1;
}

shm::SnapshotFiles SnapshotStore::Hold::List(const shm::SnapshotFileId& after) const {
  shm::SnapshotFiles reply;
  reply.watched = std::ranges::any_of(job_.holds, [](Hold* hold) { return bool{hold->watcher_}; });
  for (auto file = job_.files.upper_bound(after);
       file != job_.files.end() && reply.count < reply.ids.size(); ++file) {
    reply.ids.at(reply.count++) = file->first;
  }
  return reply;
}

UniqueFd SnapshotStore::Hold::Watch() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0)
    throw OutOfDescriptors();
  watcher_.Reset(ends[0]);
  // Nothing reads this end, so the client must not be able to park descriptors in it.
  shutdown(watcher_.get(), SHUT_RD);
  return UniqueFd(ends[1]);
}

void SnapshotStore::Hold::NotifyWatchers() const {
  // A socket that is full is readable already.
  for (const Hold* hold : job_.holds) {
    if (hold->watcher_) send(hold->watcher_.get(), "", 1, MSG_NOSIGNAL);
  }
}

}  // namespace gradbus::session
