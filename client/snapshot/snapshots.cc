#include "client/snapshot/snapshots.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <thread>
#include <utility>

#include "client/group_handle.h"
#include "client/snapshot/keeper.h"
#include "shm/segment.h"

namespace gradbus::client::snapshot {
namespace {

constexpr Milliseconds kInterruptInterval{100};
constexpr Milliseconds kLauncherPollInterval{5};

// What a rank tells the others when it begins a commit.
struct Proposal {
  int64_t step = 0;
  uint64_t replicas = 0;
  uint64_t has_replicas_on_gpu = 0;
  uint64_t random = 0;
};

shm::HoldSnapshots JobOfJoin(const shm::Join& join) {
  shm::HoldSnapshots job;
  job.secret = join.secret;
  job.launch = join.launch;
  return job;
}

void CheckSameStep(std::span<const Proposal> proposals) {
  for (size_t rank = 1; rank < proposals.size(); ++rank) {
    if (proposals[rank].step == proposals[0].step) continue;
    throw Error(ErrorCode::kMismatch,
                fmt::format("rank 0 commits step {}, but rank {} commits step {}; commit the same "
                            "steps on every rank",
                            proposals[0].step, rank, proposals[rank].step),
                RankList::Of(OnlyRank(0) | OnlyRank(static_cast<int>(rank))));
  }
}

// Runs this rank's part of a collective call. The other ranks must not wait for it if that fails.
template <class Body>
auto AbortOnError(Peers& peers, Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    peers.Abort(error.what());
    throw;
  }
}

}  // namespace

Snapshots::Snapshots(gradbus_group& group, const shm::Join& join)
    : group_(group),
      job_(JobOfJoin(join)),
      group_hash_(HashOfName(join.group_name.str())),
      files_(group.client(), job_, group_hash_) {}

std::optional<int64_t> Snapshots::Agree() {
  const auto lock = Enter();
  const std::shared_ptr<Group> group = group_.CurrentGeneration();
  Peers peers = PeersOf(group);
  generation_ = 0;
  unconfirmed_ = false;
  restorable_.reset();
  FinishWriter(peers);

  const auto synchronize = [&] { AbortOnError(peers, [&] { files_.Synchronize(); }); };
  synchronize();
  AbortOnError(peers, [&] { AwaitLauncher(); });
  // Afterwards the daemons have every file that any rank had kept.
  peers.Barrier();
  synchronize();
  FileMap files = AbortOnError(peers, [&] { return MapFiles({}); });
  const Candidate own = {group_.client().connection()->daemon().address, history_,
                         files_.watched() ? 1U : 0U, RandomId()};
  const Agreement agreement = snapshot::Agree(peers, own, files);
  history_.lineage = agreement.history.lineage;
  history_.last_serial = agreement.history.last_serial;
  if (agreement.commit) Repair(group, agreement, files);

  std::vector<uint64_t> in_use;
  for (const auto& file : slots_ | std::views::join) in_use.push_back(file->id().number);
  const auto lists = peers.AllGatherLists(in_use);
  in_use.clear();
  std::ranges::copy(lists | std::views::join, std::back_inserter(in_use));
  synchronize();
  // Afterwards every rank holds the repaired files, so the other commits can go.
  peers.Barrier();
  AbortOnError(peers, [&] { RollBack(agreement, MapFiles(files), in_use); });
  generation_ = group->assignment().generation;
  return last_step_;
}

void Snapshots::Commit(int64_t step, const gradbus_buffer* buffers, size_t count) {
  const auto lock = Enter();
  const std::shared_ptr<Group> group = AgreedGeneration();
  if (step <= last_step_.value_or(-1)) {
    Throw(ErrorCode::kInvalidArgument, "cannot commit step {}{}; steps are {}", step,
          last_step_ ? fmt::format(" after step {}", *last_step_) : "",
          last_step_ ? "committed in increasing order" : "not negative");
  }
  const std::vector<Buffer> checked = ReadBuffers(buffers, count);
  Peers peers = PeersOf(group);
  Confirm(peers);

  Proposal own = {.step = step, .random = RandomId()};
  for (const Buffer& buffer : checked | std::views::filter(&Buffer::replicated)) {
    ++own.replicas;
    if (buffer.gpu) own.has_replicas_on_gpu = 1;
  }
  const std::vector<Proposal> proposals = peers.AllGather(own);
  CheckSameStep(proposals);
  const uint64_t id = proposals[0].random;
  std::vector<Replica> replicas;
  AbortOnError(peers, [&] {
    Copier copier(group_.client().devices());
    copier.WaitForProgram(checked);
    const bool as_on_gpu = std::ranges::any_of(proposals, &Proposal::has_replicas_on_gpu);
    for (const Buffer& buffer : checked | std::views::filter(&Buffer::replicated))
      replicas.push_back({buffer.hash, buffer.size, copier.Fingerprint(buffer, id, as_on_gpu)});
  });
  replicas = peers.AllGatherPadded(std::move(replicas),
                                   std::ranges::max(proposals, {}, &Proposal::replicas).replicas);
  const int rank = peers.rank();
  FilePlan plan = PlanFile(nodes_, rank, checked, replicas);

  const FileHeader header = {
      {id, history_.lineage, ++history_.last_serial, step, peers.world_size()},
      history_.confirmed,
      {rank, peers.world_size(), rank},
      static_cast<uint32_t>(plan.entries.size())};
  history_.AddRole(id, rank);
  last_step_ = step;
  restorable_.reset();
  unconfirmed_ = true;
  newest_slot_ ^= 1;
  AbortOnError(peers, [&] {
    Slot& slot = slots_.at(newest_slot_);
    for (const size_t needed = 1 + nodes_.MirroredBy(rank).size(); slot.size() > needed;) {
      files_changed_ = true;
      files_.Remove(slot.back()->id());
      slot.pop_back();
    }
    writer_.emplace(Writer::Task{group, nodes_, header, std::move(plan),
                                 std::bind_front(&Snapshots::PrepareFile, this, std::ref(slot))},
                    group_.client().devices());
    const std::scoped_lock copied_lock(copied_mutex_);
    copied_ = writer_->copied();
  });
}

void Snapshots::Wait() {
  const auto lock = Enter();
  Peers peers = PeersOf(AgreedGeneration());
  Confirm(peers);
}

void Snapshots::WaitForCopies() {
  std::unique_lock lock(copied_mutex_);
  const std::shared_future<void> copied = copied_;
  lock.unlock();
  if (copied.valid()) copied.wait();
}

uint64_t Snapshots::SizeOf(std::string_view name) {
  const auto lock = Enter();
  return FindBuffer(name).size;
}

void Snapshots::Restore(const gradbus_buffer* buffers, size_t count) {
  const auto lock = Enter();
  const std::vector<Buffer> checked = ReadBuffers(buffers, count);
  for (const Buffer& buffer : checked) {
    if (const uint64_t size = FindBuffer(buffer.name).size; size != buffer.size) {
      Throw(ErrorCode::kInvalidArgument,
            "buffer {:?} has {} bytes, but had {} when it was committed; pass one of that size",
            buffer.name, buffer.size, size);
    }
  }
  if (!restorable_) return;
  const auto throw_overwritten = [&] {
    Throw(ErrorCode::kRankLost,
          "the job has gone on without this rank, and has overwritten step {}; end this process",
          restorable_->commit.step);
  };
  Copier copier(group_.client().devices());
  copier.WaitForProgram(checked);
  for (const Buffer& buffer : checked) {
    const auto cover = restorable_->catalog.Cover(FindBuffer(buffer.name));
    if (!cover) return throw_overwritten();
    for (const auto& [entry, file, holder] : *cover)
      copier.CopyIn(buffer, entry.begin,
                    restorable_->files.at(file)->Bytes(entry.offset, entry.length));
  }
  copier.Wait();
  for (const auto& file : std::views::values(restorable_->files)) {
    if (file->ReadHeader().commit.id != restorable_->commit.id) throw_overwritten();
  }
}

void Snapshots::Discard() {
  const auto lock = Enter();
  Peers peers = PeersOf(AgreedGeneration());
  Confirm(peers);
  peers.Barrier();
  generation_ = 0;
  history_ = {};
  restorable_.reset();
  slots_ = {};
  inherited_.clear();
  // No rank can add a file before all have come to the next agreement.
  AbortOnError(peers, [&] {
    while (!files_.all().empty()) files_.Remove(shm::SnapshotFileId(files_.all().begin()->first));
  });
}

std::unique_lock<std::mutex> Snapshots::Enter() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    Throw(ErrorCode::kInvalidArgument,
          "another call on this group's snapshots is in progress; make one at a time");
  }
  return lock;
}

bool Snapshots::Interrupted() const {
  const auto check = interrupted_.load();
  return check != nullptr && check() != 0;
}

Peers Snapshots::PeersOf(std::shared_ptr<Group> group) {
  files_.set_timeout(group->daemon_timeout());
  return {std::move(group), [this] { return Interrupted(); }};
}

std::shared_ptr<Group> Snapshots::AgreedGeneration() const {
  std::shared_ptr<Group> group = group_.CurrentGeneration();
  if (generation_ != 0 && generation_ == group->assignment().generation) return group;
  if (const std::optional<Error> failure = group->Failure()) throw Error(*failure);
  Throw(ErrorCode::kInvalidArgument,
        "the ranks have not agreed on a step since the group formed; have them agree first");
}

void Snapshots::AwaitLauncher() {
  const std::shared_ptr<Connection> connection = group_.client().connection();
  if (!Keeper::IsAnnounced(job_, *connection)) return;
  // A survivor has the same files as the launcher.
  for (auto left = connection->timeout(); !files_.watched() && history_.lineage == 0;) {
    left -= kLauncherPollInterval;
    if (left < Milliseconds(0) || Interrupted()) {
      Throw(ErrorCode::kDeadlineExceeded,
            "the launcher has not handed the job's snapshots to gradbusd; check whether its "
            "process is stopped or gone");
    }
    std::this_thread::sleep_for(kLauncherPollInterval);
    files_.Synchronize();
  }
}

// Returns a mapping of each file of the node, and reuses those in `mapped` and in the slots.
FileMap Snapshots::MapFiles(const FileMap& mapped) const {
  FileMap known = mapped;
  for (const auto& file : slots_ | std::views::join) known[file->id().number] = file;
  FileMap files;
  for (const auto& [id, held] : files_.all()) {
    const auto found = known.find(id.number);
    files[id.number] = found != known.end()
                           ? found->second
                           : std::make_shared<File>(id, held.file.get(), /*writable=*/false);
  }
  return files;
}

// The file gets its pages only after the daemon has checked the quota.
std::shared_ptr<File> Snapshots::CreateFile(uint64_t bytes) {
  const shm::SnapshotFileId id = {group_hash_, RandomId()};
  UniqueFd memory = shm::Segment::CreateSparseFile("gradbus-snapshot", File::CapacityFor(bytes));
  auto file = std::make_shared<File>(id, memory.get(), /*writable=*/true);
  files_changed_ = true;
  files_.Add(id, std::move(memory));
  return file;
}

File& Snapshots::PrepareFile(Slot& slot, size_t index, uint64_t bytes) {
  if (index == slot.size()) slot.push_back(CreateFile(bytes));
  slot[index]->Invalidate(history_.confirmed);
  if (!slot[index]->Suits(bytes)) {
    files_changed_ = true;
    files_.Remove(slot[index]->id());
    slot[index] = CreateFile(bytes);
  }
  return *slot[index];
}

// Fetches the pieces that this node lacks into a new file, and sends those that others lack.
void Snapshots::Repair(const std::shared_ptr<Group>& group, const Agreement& agreement,
                       FileMap& files) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the caller has checked it.
  const snapshot::Commit& commit = agreement.commit.value();
  Peers peers = PeersOf(group);
  AbortOnError(peers, [&] {
    std::vector<Entry> entries = agreement.repair.files[peers.rank()];
    std::shared_ptr<File> file;
    // After a shrink, even an empty file tells a replacement of this rank whose buffers it gets.
    if (!entries.empty() || commit.world_size != peers.world_size()) {
      file = CreateFile(LayOut(entries));
      files[file->id().number] = file;
      std::ranges::copy(entries, file->Entries(entries.size()).begin());
    }
    // All ranks go through the same list and pause at the same places, so none waits in vain.
    size_t posted = 0;
    for (const auto& [source, receiver, index] : agreement.repair.transfers) {
      if (source.holder == peers.rank())
        peers.Send(files.at(source.file)->Bytes(source.entry.offset, source.entry.length),
                   receiver);
      if (receiver == peers.rank()) {
        peers.Receive(file->Bytes(entries[index].offset, entries[index].length),
                      static_cast<int>(source.holder));
      }
      if (++posted % (kMaxOpenMessages / 4) == 0) peers.WaitForMessages();
    }
    peers.WaitForMessages();
    if (!file) return;
    file->Finish({commit,
                  agreement.history.confirmed,
                  {peers.rank(), peers.world_size(), agreement.former_rank},
                  static_cast<uint32_t>(entries.size())});
  });
}

// Makes the agreed commit the newest, and discards all others. `in_use` lists all ranks' slots.
void Snapshots::RollBack(const Agreement& agreement, const FileMap& files,
                         std::span<const uint64_t> in_use) {
  const snapshot::Commit commit = agreement.commit.value_or(snapshot::Commit());
  const auto is_agreed = [&](const std::shared_ptr<File>& file) {
    return commit.id != 0 && file->ReadHeader().commit.id == commit.id;
  };
  nodes_ = agreement.nodes;
  history_.confirmed = commit.serial;
  history_.AddRole(commit.id, agreement.former_rank);
  last_step_ = agreement.commit ? std::optional(commit.step) : std::nullopt;
  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_.at(i);
    std::erase_if(slot, [&](const auto& file) { return !files.contains(file->id().number); });
    if (std::ranges::any_of(slot, is_agreed)) newest_slot_ = i;
    for (const auto& file : slot) {
      if (!is_agreed(file)) file->Invalidate(history_.confirmed);
    }
  }

  inherited_.clear();
  Restorable restorable = {commit, agreement.former_rank, {}, {}};
  for (const auto& [number, file] : files) {
    const bool is_in_slot = std::ranges::count(in_use, number) != 0;
    if (const auto entries = commit.id != 0 ? file->ReadEntries(commit.id) : std::nullopt) {
      for (const Entry& entry : *entries) restorable.catalog.Add({entry, number});
      restorable.files.emplace(number, file);
      if (!is_in_slot) inherited_.push_back(file->id());
    } else if (!is_in_slot) {
      files_.Remove(file->id());
    }
  }
  if (agreement.commit) restorable_ = std::move(restorable);
}

std::exception_ptr Snapshots::FinishWriter(Peers& peers) {
  if (!writer_) return nullptr;
  const std::shared_future<void> finished = writer_->finished();
  for (bool aborted = false; finished.wait_for(kInterruptInterval) != std::future_status::ready;) {
    if (aborted || !Interrupted()) continue;
    peers.Abort(kInterrupted);
    aborted = true;
  }
  writer_.reset();
  try {
    finished.get();
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

void Snapshots::Confirm(Peers& peers) {
  if (!unconfirmed_) return;
  // After an error the group has failed, so a second call cannot confirm the commit either.
  if (const std::exception_ptr error = FinishWriter(peers)) std::rethrow_exception(error);
  if (std::ranges::any_of(peers.AllGather(files_changed_ ? 1 : 0), std::identity())) {
    // A new file must outlast its writer and the daemon before the older commit is given up.
    AbortOnError(peers, [&] { files_.Synchronize(); });
    peers.Barrier();
    files_changed_ = false;
  }
  unconfirmed_ = false;
  history_.confirmed = history_.last_serial;
  AbortOnError(peers, [&] {
    for (const shm::SnapshotFileId& id : std::exchange(inherited_, {})) files_.Remove(id);
  });
}

const Entry& Snapshots::FindBuffer(std::string_view name) const {
  if (!restorable_) {
    Throw(ErrorCode::kInvalidArgument,
          "there is no step to restore buffer {:?} from; restore after the ranks have agreed on "
          "one, and before the next commit",
          name);
  }
  if (const auto* buffers = restorable_->catalog.BuffersOf(restorable_->former_rank)) {
    if (const auto found = buffers->find(HashOfName(name)); found != buffers->end())
      return found->second;
  }
  Throw(ErrorCode::kInvalidArgument,
        "rank {} has committed no buffer {:?} in step {}; restore the buffers that it has",
        restorable_->former_rank, name, restorable_->commit.step);
}

}  // namespace gradbus::client::snapshot
