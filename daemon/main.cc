#include <sys/socket.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "base/version.h"
#include "daemon/daemon.h"
#include "daemon/engine/host/kernel.h"
#include "daemon/flags.h"
#include "daemon/os/log.h"
#include "daemon/os/process.h"
#include "shm/endpoint.h"

namespace gradbus {
namespace {

// How long a private daemon outlives its last client. A launcher can restart a job in that time.
constexpr std::chrono::seconds kPrivateIdleExit{5};

session::Listener Listen(UniqueFd activated, const std::string& path, int type) {
  if (activated) return {std::move(activated), type};
  return {path, type};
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
  const std::string named = activated.sessions ? activated.path : settings.socket;
  const std::string socket = std::filesystem::absolute(is_private ? shm::PrivateSocket() : named);
  shm::SocketAddress(shm::ControlSocket(socket));
  // The options are checked before detaching, while the parent can still read the error.
  DaemonOptions options = DaemonOptions::Of(settings, socket);
  if (is_private) options.idle_exit = kPrivateIdleExit;
  engine::PrepareForCuda();
  engine::PrepareForUcx();
  if (options.cluster.interface) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): there is no other thread.
    setenv("NCCL_SOCKET_IFNAME", ("=" + options.cluster.interface->name).c_str(), /*replace=*/0);
  }
  // If this fails, so does the lock, with a better message.
  mkdir(std::filesystem::path(socket).parent_path().c_str(), is_private ? 0700 : 0755);
  // Activated sockets need no lock, and their folder may not be writable.
  const UniqueFd lock = activated.control ? UniqueFd() : session::LockSocketPath(socket);
  session::Listener control =
      Listen(std::move(activated.control), shm::ControlSocket(socket), SOCK_STREAM);
  session::Listener sessions = Listen(std::move(activated.sessions), socket, SOCK_SEQPACKET);
  // The sockets listen by now, so whoever waits for this process to exit can connect.
  UniqueFd starter = is_private ? Detach(shm::PrivateFolder() + "/gradbusd.log") : UniqueFd();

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
  starter.Reset();
  LogInfo("gradbusd {} is listening at {:?} (threads: {}, {}, chunks of {} bytes)", kVersion,
          socket, options.threads, engine::KernelTarget(), settings.chunk_bytes);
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
  } catch (const gradbus::Error& error) {
    return gradbus::Fail(error, 2);
  }
  gradbus::Serve(*store, flags->is_private);
  return 0;
} catch (const std::exception& error) {
  return gradbus::Fail(error, 1);
}
