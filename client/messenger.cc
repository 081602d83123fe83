#include "client/messenger.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <cstring>

#include "client/await_signal.h"
#include "client/background_thread.h"
#include "client/gpu/stream_gate.h"
#include "client/host_copy.h"
#include "plan/plan.h"

namespace gradbus::client {
namespace {

// The senders of this many receives from any rank are kept, as the results of collectives are.
constexpr size_t kKeptSources = 16384;

}  // namespace

Messenger::Messenger(const Dependencies& dependencies, uint64_t channel, Milliseconds timeout)
    : deps_(dependencies) {
  const StagingGeometry staging = deps_.channel.geometry().staging;
  const UniqueFd file =
      shm::Segment::CreateSparseFile("gradbus-mailbox", shm::Mailbox::Bytes(staging));
  mailbox_ = std::make_shared<shm::Mailbox>(file.get(), staging);
  shm::Prefault(&header(), shm::kHeaderBytes);
  shm::Prefault(mailbox_->daemon_area().data(), mailbox_->daemon_area().size());
  for (uint32_t slot = 0; slot < shm::kEagerSlots; ++slot)
    free_eager_slots_.push_back(shm::kFirstEagerSlot + slot);
  thread_ = StartBackgroundThread("gradbus-mail", [this](const auto& stop) { RunThread(stop); });
  shm::OpenMailbox open;
  open.channel = channel;
  deps_.connection.Call(open, timeout, file.get());
}

Messenger::~Messenger() {
  thread_ = {};
  for (const auto& [number, open] : open_) {
    for (const UniqueFd& watcher : open.watchers) eventfd_write(watcher.get(), 1);
  }
}

uint32_t Messenger::NextIndex() const {
  const std::scoped_lock lock(mutex_);
  if (!free_indices_.empty()) return free_indices_.back();
  if (numbers_.size() < kMaxOpenMessages) return numbers_.size();
  Throw(ErrorCode::kResourceExhausted,
        "it has {} open sends and receives; wait for an earlier one, then submit again",
        kMaxOpenMessages);
}

uint64_t Messenger::Post(const LocalOp& op, int gpu) {
  // This frees the indices and eager slots of messages that nobody has asked about.
  HandleEvents(/*block=*/false);
  const uint64_t number = posted_ + 1;
  Open open;
  open.index = NextIndex();
  open.envelope = op.envelope();
  open.data = static_cast<std::byte*>(const_cast<void*>(op.AnyMemory()));
  open.timeout_ms = op.timeout_ms();
  open.on_gpu = gpu != kHost;
  shm::Prefault(&mailbox_->words(open.index), sizeof(shm::MessageWords));

  std::shared_lock<std::shared_mutex> exports;
  if (open.on_gpu) {
    if (!gpu_owner_) {
      gpu_owner_ = std::make_unique<GpuMessages>(mailbox_, deps_.connection, deps_.devices, gpu);
      gpu_ = gpu_owner_.get();
    }
    exports = deps_.devices.exports().Hold();
    open.ref = gpu_owner_->Prepare(number, open.index, open.envelope, open.data, op.stream());
  } else if (open.data != nullptr) {
    LocateOnHost(open);
  }
  mailbox_->descriptor(open.index) = {open.envelope, open.ref, 0};

  const std::scoped_lock lock(mutex_);
  const uint32_t index = open.index;
  if (index == numbers_.size()) numbers_.emplace_back();
  open_.emplace(number, std::move(open));
  // Another thread may have freed more indices meanwhile.
  const auto taken = std::ranges::find(free_indices_.rbegin(), free_indices_.rend(), index);
  if (taken != free_indices_.rend()) free_indices_.erase(std::prev(taken.base()));
  numbers_[index] = posted_ = number;
  deps_.channel.header().cpu.store(sched_getcpu(), std::memory_order_relaxed);
  PushPost(index);
  return number;
}

void Messenger::LocateOnHost(Open& open) {
  const uint64_t bytes = open.envelope.bytes();
  Allocator::Location location = deps_.allocator.Locate(open.data, bytes);
  open.ref = location.ref;
  open.allocation = std::move(location.staged);
  if (open.ref.buffer != shm::kStagedBuffer || open.envelope.kind != OpKind::kSend ||
      bytes > mailbox_->slot_bytes()) {
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    if (free_eager_slots_.empty()) return;
    open.ref = {shm::kEagerBuffer, free_eager_slots_.back()};
    free_eager_slots_.pop_back();
  }
  std::memcpy(mailbox_->slot(open.ref.offset), open.data, bytes);
}

void Messenger::PushPost(uint32_t post) {
  mailbox_->post(posts_).store(post, std::memory_order_relaxed);
  // Orders the descriptor and the data before the count, and the count before WakeDaemon().
  header().posts.store(++posts_);
  deps_.connection.WakeDaemon(deps_.channel.header());
}

void Messenger::StartDeadline(Open& open, Milliseconds group_timeout) {
  if (std::exchange(open.awaited, true)) return;
  std::atomic_ref(mailbox_->descriptor(open.index).timeout_ms)
      .store(open.timeout_ms != 0 ? open.timeout_ms : group_timeout.count(),
             std::memory_order_relaxed);
  PushPost(open.index | shm::kAwaitPost);
}

void Messenger::HandleEvents(bool block) {
  const uint64_t events = header().events.load();
  if (events == header().handled.load(std::memory_order_acquire)) return;
  std::unique_lock lock(events_mutex_, std::defer_lock);
  if (block) lock.lock();
  if (!block && !lock.try_lock()) return;
  while (!stopped_ && handled_ < events) {
    const shm::MessageEvent event = mailbox_->event(handled_);
    Handle(event);
    header().handled.store(++handled_);
    if (event.type != shm::MessageEvent::Type::kDone)
      deps_.connection.WakeDaemon(deps_.channel.header());
  }
}

void Messenger::Handle(const shm::MessageEvent& event) {
  std::unique_lock lock(mutex_);
  const uint64_t number = numbers_[event.index];
  if (event.type == shm::MessageEvent::Type::kDone) return Close(number, event.source);
  const Open& open = open_.at(number);
  lock.unlock();
  std::byte* slot = mailbox_->slot(event.slot);
  std::byte* user = open.data + event.offset;
  const bool fills = event.type == shm::MessageEvent::Type::kFill;
  const auto bytes =
      std::min<uint64_t>(mailbox_->slot_bytes(), open.envelope.bytes() - event.offset);
  if (!fills && 2 * open.envelope.bytes() > plan::kCachedTraffic)
    return CopyPastCache({user, {slot, bytes}});
  std::memcpy(fills ? slot : user, fills ? user : slot, bytes);
}

void Messenger::Close(uint64_t number, int source) {
  const auto closed = open_.extract(number);
  const Open& open = closed.mapped();
  free_indices_.push_back(open.index);
  if (open.ref.buffer == shm::kEagerBuffer) free_eager_slots_.push_back(open.ref.offset);
  if (open.envelope.peer == kAnySource) sources_[number] = source;
  if (sources_.size() > kKeptSources) sources_.erase(sources_.begin());
  if (!open.watchers.empty()) --header().watched;
  for (const UniqueFd& watcher : open.watchers) eventfd_write(watcher.get(), 1);
}

bool Messenger::Poll(uint64_t number, bool block) {
  if (failed()) {
    RecordFailure();
    failures_->Check(number);  // NOLINT(bugprone-unchecked-optional-access)
    return true;
  }
  HandleEvents(block);
  const std::scoped_lock lock(mutex_);
  return !open_.contains(number);
}

bool Messenger::Wait(uint64_t number, Milliseconds timeout, Milliseconds group_timeout) {
  const Time deadline = Clock::now() + timeout;
  if (!Poll(number, /*block=*/false) &&
      (timeout.count() == 0 || !WaitForDaemon(number, deadline, group_timeout))) {
    return false;
  }
  GpuMessages* gpu = gpu_;
  while (gpu != nullptr && !gpu->Settle(number)) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(kStreamPollInterval);
  }
  return true;
}

bool Messenger::WaitForDaemon(uint64_t number, Time deadline, Milliseconds group_timeout) {
  struct Waiter {
    explicit Waiter(shm::MailboxHeader& mailbox) : header(mailbox) { ++header.waiters; }
    ~Waiter() {
      if (--header.waiters == 0 && header.events.load() != header.handled.load())
        header.thread_signal.Notify();
    }
    shm::MailboxHeader& header;
  } const waiter(header());
  if (const std::scoped_lock lock(mutex_); open_.contains(number))
    StartDeadline(open_.at(number), group_timeout);
  for (;;) {
    const uint32_t seen = header().waiter_signal.Read();
    if (Poll(number, /*block=*/true)) return true;
    const Time now = Clock::now();
    if (now >= deadline) return false;
    AwaitSignal(header().waiter_signal, seen, now, deadline, /*world_size=*/2);
  }
}

void Messenger::StreamWait(uint64_t number, void* stream, Milliseconds group_timeout) {
  bool done = Poll(number, /*block=*/false);
  GpuMessages* gpu = gpu_;
  if (gpu != nullptr) gpu->CheckStream(stream);
  if (std::unique_lock lock(mutex_); open_.contains(number)) {
    Open& open = open_.at(number);
    if (!open.on_gpu && open.data == nullptr) return;
    if (!open.on_gpu) {
      Throw(ErrorCode::kInvalidArgument,
            "the message does not lie in GPU memory; wait for it on the host");
    }
    if (released_) {
      lock.unlock();
      done = Poll(number, /*block=*/true);
    } else {
      open.holds_stream |= !StreamGate::recovers();
      StartDeadline(open, group_timeout);
    }
  }
  if (gpu != nullptr) gpu->Wait(number, stream, done);
}

bool Messenger::IsMatched(uint64_t number) {
  if (Poll(number, /*block=*/false)) return true;
  const std::scoped_lock lock(mutex_);
  const auto found = open_.find(number);
  return found == open_.end() || mailbox_->words(found->second.index).matched.load() == number;
}

UniqueFd Messenger::OpenDescriptor(uint64_t number) {
  UniqueFd event = UniqueFd::Checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd");
  // The caller may close its copy at any time, and the number may then mean another file.
  UniqueFd copy = UniqueFd::Checked(fcntl(event.get(), F_DUPFD_CLOEXEC, 0), "copy an eventfd");
  const std::scoped_lock lock(mutex_);
  if (const auto found = open_.find(number); found == open_.end() || released_) {
    eventfd_write(event.get(), 1);
  } else {
    if (found->second.watchers.empty()) ++header().watched;
    found->second.watchers.push_back(std::move(event));
    header().thread_signal.Notify();
  }
  return copy;
}

int Messenger::SourceOf(uint64_t number) const {
  const std::scoped_lock lock(mutex_);
  const auto found = sources_.find(number);
  return found == sources_.end() ? kAnySource : found->second;
}

std::vector<Messenger::Unfinished> Messenger::ListUnfinished() const {
  std::vector<Unfinished> unfinished;
  const std::scoped_lock lock(mutex_);
  for (const auto& [number, open] : open_) {
    if (!IsCompleted(number, open))
      unfinished.push_back({number, open.envelope, open.holds_stream});
  }
  return unfinished;
}

std::vector<uint64_t> Messenger::ListUnsettled() const {
  const GpuMessages* gpu = gpu_;
  std::vector<uint64_t> numbers = gpu != nullptr ? gpu->List() : std::vector<uint64_t>();
  const std::scoped_lock lock(mutex_);
  for (const auto& [number, open] : open_) numbers.push_back(number);
  return numbers;
}

std::set<uint64_t> Messenger::MatchedBuffers(bool on_gpu) const {
  std::set<uint64_t> buffers;
  if (header().failed.load() != 0) return buffers;
  const std::scoped_lock lock(mutex_);
  for (const auto& [number, open] : open_) {
    if (open.envelope.kind == OpKind::kReceive && open.on_gpu == on_gpu &&
        mailbox_->words(open.index).matched.load() == number && !IsCompleted(number, open)) {
      buffers.insert(open.ref.buffer);
    }
  }
  return buffers;
}

bool Messenger::waits_for_daemon() const {
  const std::scoped_lock lock(mutex_);
  return !failed() && std::ranges::any_of(open_, [this](const auto& entry) {
    return !IsCompleted(entry.first, entry.second);
  });
}

Error Messenger::Cause() const {
  if (header().failed.load() != 0) return header().failure.ToError();
  return *local_failure_;  // NOLINT(bugprone-unchecked-optional-access)
}

void Messenger::FailLocally(const Error& error) {
  if (const std::scoped_lock lock(mutex_); !local_failure_) local_failure_ = error;
  failed_locally_ = true;
  header().waiter_signal.Notify();
  header().thread_signal.Notify();
}

void Messenger::ReleaseWaiters() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(released_, true)) return;
  for (const auto& [number, open] : open_) {
    if (open.holds_stream && !IsCompleted(number, open)) StreamGate::EndProcess(Cause());
  }
  for (const auto& [number, open] : open_) {
    if (open.on_gpu) mailbox_->words(open.index).done.fetch_or(shm::kGateOpen);
    for (const UniqueFd& watcher : open.watchers) eventfd_write(watcher.get(), 1);
  }
}

void Messenger::RecordFailure() {
  std::call_once(failure_recorded_, [this] {
    // The streams come first, so that no caller sees a failure that is to end the process.
    ReleaseWaiters();
    // What the daemon has completed is still copied out, so a sender may leave at once.
    HandleEvents(/*block=*/true);
    const std::scoped_lock lock(events_mutex_, mutex_);
    stopped_ = true;
    MessageFailures& failures = failures_.emplace(Cause(), posted_.load());
    for (const auto& [number, open] : open_) {
      failures.touched[number] = open.envelope.kind == OpKind::kReceive &&
                                 mailbox_->words(open.index).matched.load() == number;
    }
  });
}

std::optional<MessageFailures> Messenger::FinalRecord() {
  if (!failed()) return std::nullopt;
  RecordFailure();
  // NOLINTBEGIN(bugprone-unchecked-optional-access)
  MessageFailures record = *failures_;
  if (GpuMessages* gpu = gpu_) {
    for (const uint64_t number : gpu->List()) {
      if (!record.HasFailed(number)) gpu->Settle(number);
    }
    if (gpu->Copying()) return std::nullopt;
  }
  // NOLINTEND(bugprone-unchecked-optional-access)
  // A post may have raced with the failure.
  for (uint64_t number = record.last_posted; number < posted_;) record.touched[++number] = false;
  record.last_posted = posted_;
  return record;
}

void Messenger::Stop(Milliseconds timeout) {
  ReleaseWaiters();
  {
    const std::scoped_lock lock(events_mutex_);
    stopped_ = true;
  }
  const Time deadline = Clock::now() + timeout;
  while (gpu_owner_ && gpu_owner_->Copying() && Clock::now() < deadline)
    std::this_thread::sleep_for(kStreamPollInterval);
}

void Messenger::RunThread(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { header().thread_signal.Notify(); });
  for (;;) {
    const uint32_t seen = header().thread_signal.Read();
    if (stop.stop_requested()) return;
    // After a failure it copies nothing, since the trainer may be about to leave without waiting.
    if (failed()) return ReleaseWaiters();
    const uint64_t before = header().handled.load();
    HandleEvents(/*block=*/true);
    if (header().handled.load() == before) {
      header().thread_signal.Sleep(seen, kNever);
    } else {
      AwaitSignal(header().thread_signal, seen, Clock::now(), kNever, /*world_size=*/2);
    }
  }
}

}  // namespace gradbus::client
