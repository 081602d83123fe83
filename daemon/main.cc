#include <sys/socket.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "base/file_text.h"
#include "base/version.h"
#include "daemon/daemon.h"
#include "daemon/dry_run.h"
#include "daemon/flags.h"
#include "daemon/os/log.h"
#include "daemon/os/process.h"
#include "daemon/socket_restorer.h"
#include "kernel/kernel.h"
#include "shm/endpoint.h"

namespace gradbus {
namespace {

session::Listener Listen(UniqueFd activated, const std::string& path, int type) {
  if (activated) return {std::move(activated), type};
  return {path, type};
}

// Returns what puts a private daemon's log and settings file back after they have been removed.
std::function<void()> PrivateFilesRestorer(const std::string& socket, const std::string& log) {
  const std::string path = shm::SettingsFile(socket);
  return [log, path, settings = ReadFileText(path)] {
    if (access(path.c_str(), F_OK) != 0) WriteFileText(path, settings);
    const UniqueFd file = OpenLogFile(log);
    dup2(file.get(), STDERR_FILENO);
  };
}

void Serve(config::Store& store, bool is_private) {
  if (is_private) {
    ForgetParent();
    shm::CheckPrivateFolder();
  }
  // A private daemon ignores the service manager that its parent may have.
  ActivatedSockets activated = is_private ? ActivatedSockets() : ActivatedSockets::Take();
  const Notifier notifier = is_private ? Notifier() : Notifier::FromEnvironment();
  const UniqueFd signals = CatchSignals();

  const config::Settings& settings = store.initial();
  const std::string socket =
      std::filesystem::absolute(activated.sessions ? activated.path : settings.socket);
  // Activated sockets need no lock, and their folder may not be writable.
  const bool owns_path = !activated.control;
  if (owns_path) session::CheckSocketPath(socket);
  // The options are checked before detaching, while the parent can still read the error.
  DaemonOptions options = DaemonOptions::Of(settings, socket);
  if (is_private) options.idle_exit = shm::kPrivateIdleExit;
  engine::PrepareForCuda();
  engine::PrepareForUcx();
  if (options.cluster.interface) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): there is no other thread.
    setenv("NCCL_SOCKET_IFNAME", ("=" + options.cluster.interface->name).c_str(), /*replace=*/0);
  }
  // If this fails, so does the lock, with a better message.
  mkdir(std::filesystem::path(socket).parent_path().c_str(), is_private ? 0700 : 0755);
  std::optional<session::SocketLock> lock;
  if (owns_path) lock.emplace(socket);
  session::Listener control =
      Listen(std::move(activated.control), shm::ControlSocket(socket), SOCK_STREAM);
  session::Listener sessions = Listen(std::move(activated.sessions), socket, SOCK_SEQPACKET);
  const std::string log = is_private ? shm::PrivateFolder() + "/gradbusd.log" : "";
  // The sockets listen by now, so whoever waits for this process to exit can connect.
  UniqueFd starter = is_private ? Detach(log) : UniqueFd();

  OpenLog(settings.log_format);
  std::optional<Daemon> daemon;
  try {
    daemon.emplace(options,
                   Daemon::Dependencies{store, sessions, control, notifier, signals.get()});
  } catch (const Error&) {
    FlushLog();
    if (starter) dup2(starter.get(), STDERR_FILENO);
    throw;
  }
  std::optional<SocketRestorer> restorer;
  if (lock) {
    restorer.emplace(
        socket, *lock, std::vector{&control, &sessions},
        is_private ? PrivateFilesRestorer(socket, log) : [] {});
  }
  starter.Reset();
  LogInfo("gradbusd {} is listening at {:?} (threads: {}, {}, chunks of {} bytes)", kVersion,
          socket, options.threads, KernelTarget(), settings.chunk_bytes);
  notifier.Send("READY=1\nSTATUS=serving");
  try {
    daemon->Run();
  } catch (const Error& error) {
    Log(LogLevel::kError, "exiting: " + error.message());
    // Tidying up after a failed GPU might never end.
    FlushLog();
    std::_Exit(1);
  }
  daemon.reset();
  FlushLog();
}

int Fail(const std::exception& error, int exit_code) {
  std::fprintf(stderr, "gradbusd: %s\n", error.what());
  return exit_code;
}

}  // namespace
}  // namespace gradbus

int main(int argc, char** argv) try {
  gradbus::RaiseFileLimit();
  gradbus::UseOneHeap();
  const auto parsed = gradbus::ParseFlags(argc, argv);
  const auto* flags = std::get_if<gradbus::Flags>(&parsed);
  if (flags == nullptr) return std::get<int>(parsed);
  std::optional<gradbus::config::Store> store;
  try {
    store.emplace(flags->file, gradbus::config::ReadVariables(), flags->settings);
    if (flags->dry_run) {
      gradbus::DryRun(*store);
      return 0;
    }
  } catch (const gradbus::Error& error) {
    return gradbus::Fail(error, 2);
  }
  gradbus::Serve(*store, flags->is_private);
  return 0;
} catch (const std::exception& error) {
  return gradbus::Fail(error, 1);
}
