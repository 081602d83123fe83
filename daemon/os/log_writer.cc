#include "daemon/os/log_writer.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <thread>
#include <utility>

#include "base/unique_fd.h"

namespace gradbus {
namespace {

constexpr size_t kMaxWaitingLogBytes = size_t{1} << 20;

// A pipe or a terminal is opened anew, since its other writers would otherwise get the flag too.
void MakeStandardErrorNonBlocking() {
  struct stat file{};
  fstat(STDERR_FILENO, &file);
  if (S_ISSOCK(file.st_mode)) {
    fcntl(STDERR_FILENO, F_SETFL, fcntl(STDERR_FILENO, F_GETFL) | O_NONBLOCK);
  } else if (S_ISFIFO(file.st_mode) || S_ISCHR(file.st_mode)) {
    const UniqueFd own(open("/proc/self/fd/2", O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
    if (own) dup2(own.get(), STDERR_FILENO);
  }
}

void WriteToStandardError(std::string_view text) {
  while (!text.empty()) {
    // A pipe keeps a short write whole, so each line is written by itself.
    const ssize_t written =
        write(STDERR_FILENO, text.data(), text.substr(0, text.find('\n')).size() + 1);
    if (written < 0 && errno != EAGAIN && errno != EINTR) return;
    pollfd writable = {.fd = STDERR_FILENO, .events = POLLOUT, .revents = 0};
    if (written < 0) poll(&writable, 1, -1);
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

}  // namespace

LogWriter& LogWriter::Start() {
  MakeStandardErrorNonBlocking();
  static auto* const writer = new LogWriter;
  std::thread(&LogWriter::RunThread, writer).detach();
  return *writer;
}

bool LogWriter::Write(std::string_view line) {
  const std::scoped_lock lock(mutex_);
  if (waiting_.size() >= kMaxWaitingLogBytes) return false;
  waiting_ += line;
  changed_.notify_all();
  return true;
}

void LogWriter::Flush(Milliseconds timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [this] { return waiting_.empty() && !writing_; });
}

void LogWriter::RunThread() {
  pthread_setname_np(pthread_self(), "gradbusd-log");
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [this] { return !waiting_.empty(); });
    const std::string text = std::exchange(waiting_, {});
    writing_ = true;
    lock.unlock();
    WriteToStandardError(text);
    lock.lock();
    writing_ = false;
    changed_.notify_all();
  }
}

}  // namespace gradbus
