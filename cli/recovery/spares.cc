#include "cli/recovery/spares.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "cli/process_tree.h"
#include "client/process_info.h"

namespace gradbus::cli {
namespace {

// After so many deaths for each spare, the cause is taken to be permanent.
constexpr size_t kMaxSpareDeaths = 3;

}  // namespace

Spares::Spares(const RankProcesses& processes, std::vector<std::string> command, int count)
    : processes_(processes), command_(std::move(command)), count_(count) {
  if (count == 0) return;
  import_log_ = UniqueFd::Checked(memfd_create("gradbus-imports", 0), "create a file for --spares");
  fcntl(import_log_.get(), F_SETFL, O_APPEND);
  Export("GRADBUS_IMPORT_LOG_FD", import_log_.get());
}

Spares::~Spares() {
  ForgetDead();
  for (const Spare& spare : waiting_) KillProcessTree(spare.pid);
}

void Spares::ForgetDead() {
  // A spare never writes, so its socket becomes readable only when it ends.
  deaths_ += std::erase_if(waiting_, [](const Spare& spare) {
    pollfd closed = {.fd = spare.socket.get(), .events = POLLIN, .revents = 0};
    return poll(&closed, 1, 0) > 0;
  });
}

void Spares::Replenish() try {
  ForgetDead();
  if (count_ != 0 && deaths_ >= kMaxSpareDeaths * count_) {
    Say("spares keep dying, so no more are started; replacing a rank will take longer");
    count_ = 0;
  }
  while (waiting_.size() < count_) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      ThrowSystemError(errno, "create a socket for a spare");
    UniqueFd ours(ends[0]);
    const UniqueFd theirs(ends[1]);
    const Variables variables = {{"GRADBUS_SPARE_FD", std::to_string(theirs.get())}};
    waiting_.push_back({processes_.Spawn(command_, variables, theirs.get()), std::move(ours)});
  }
} catch (const Error& error) {
  Say(fmt::format("a spare cannot be started: {}", error.what()));
  ++deaths_;
}

std::optional<pid_t> Spares::Take(const Variables& variables) {
  std::string text;
  for (const auto& [name, value] : variables) text += fmt::format("{}={}", name, value) + '\0';
  ForgetDead();
  while (!waiting_.empty()) {
    const Spare spare = std::move(waiting_.front());
    waiting_.pop_front();
    if (!client::IsStopped(spare.pid) &&
        send(spare.socket.get(), text.data(), text.size(), MSG_NOSIGNAL) == std::ssize(text)) {
      deaths_ = 0;
      return spare.pid;
    }
    KillProcessTree(spare.pid);
  }
  return std::nullopt;
}

}  // namespace gradbus::cli
