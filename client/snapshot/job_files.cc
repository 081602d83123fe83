#include "client/snapshot/job_files.h"

#include <sys/random.h>

#include <cerrno>
#include <set>
#include <span>
#include <utility>

namespace gradbus::client::snapshot {

uint64_t RandomId() {
  uint64_t id = 0;
  if (getrandom(&id, sizeof(id), 0) < 0) ThrowSystemError(errno, "make a random number");
  return id | 1;
}

JobFiles::JobFiles(gradbus_client& client, const shm::HoldSnapshots& job,
                   std::optional<uint64_t> group)
    : client_(client), hold_(job), group_(group), timeout_(client.connection()->timeout()) {
  hold_.hold = RandomId();
}

JobFiles::~JobFiles() {
  shm::ReleaseSnapshots release;
  release.hold = hold_.hold;
  try {
    if (connection_) connection_->Notify(release);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it ends with the session.
  }
}

template <class Message>
shm::Packet JobFiles::Call(const shm::SnapshotFileId& id, int file) {
  Message message;
  message.hold = hold_.hold;
  message.id = id;
  shm::Packet reply = connection_->Call(message, timeout_, file);
  if (reply.fd_dropped) ThrowSystemError(EMFILE, "hold the job's snapshots");
  return reply;
}

void JobFiles::Synchronize() {
  if (auto current = client_.connection(); current != connection_) {
    connection_ = std::move(current);
    handed_over_ = false;
  }
  if (!handed_over_) {
    connection_->Call(hold_, timeout_);
    for (const auto& [id, held] : files_) Call<shm::AddSnapshotFile>(id, held.file.get());
    handed_over_ = true;
  }

  std::set<shm::SnapshotFileId> listed;
  for (shm::SnapshotFileId after;;) {
    const auto page = Call<shm::ListSnapshotFiles>(after).As<shm::SnapshotFiles>();
    watched_ = page.watched != 0;
    for (const shm::SnapshotFileId& id : std::span(page.ids).first(page.count)) {
      if (id.group == group_.value_or(id.group)) listed.insert(id);
    }
    if (page.count < page.ids.size()) break;
    after = page.ids.back();
  }
  // New files come first, in case they replace the others and the daemon dies meanwhile.
  for (const shm::SnapshotFileId& id : listed) {
    if (files_.contains(id)) continue;
    if (UniqueFd file = Call<shm::GetSnapshotFile>(id).fd) files_.try_emplace(id, std::move(file));
  }
  std::erase_if(files_, [&](const auto& each) { return !listed.contains(each.first); });
}

void JobFiles::Add(const shm::SnapshotFileId& id, UniqueFd file) {
  Call<shm::AddSnapshotFile>(id, file.get());
  files_.try_emplace(id, std::move(file));
}

void JobFiles::Remove(const shm::SnapshotFileId& id) {
  files_.erase(id);
  Call<shm::RemoveSnapshotFile>(id);
}

UniqueFd JobFiles::Watch() { return Call<shm::WatchSnapshots>({}).fd; }

}  // namespace gradbus::client::snapshot
