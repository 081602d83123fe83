#include "daemon/dry_run.h"

#include <sys/socket.h>

#include <filesystem>

#include "daemon/cluster/network_interface.h"
#include "daemon/daemon.h"
#include "daemon/os/log.h"
#include "daemon/os/process.h"
#include "shm/endpoint.h"

namespace gradbus {
namespace {

// Throws unless the daemon could listen at `address`. With `running`, it may be doing so already.
void CheckAddress(std::string_view key, const NetAddress& address, bool running) {
  const sockaddr_storage storage = address.ToSocket();
  const UniqueFd probe(socket(storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  const bool bound =
      probe && setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0 &&
      bind(probe.get(), reinterpret_cast<const sockaddr*>(&storage), sizeof(storage)) == 0;
  const int error = errno;
  if (bound || (running && error == EADDRINUSE)) return;
  Throw(ErrorCode::kInvalidArgument, "{}: cannot listen at {}: {}; choose a free port of this node",
        key, address, DescribeErrno(error));
}

// Checks the addresses, and then replaces them with free ports that no other node can reach.
void ReplaceAddresses(DaemonOptions& options, bool running) {
  const auto replace = [running](std::string_view key, NetAddress& address) {
    CheckAddress(key, address, running);
    address = {address.ipv6() ? "::1" : "127.0.0.1"};
  };
  if (options.control) replace("control-address", options.control->address);
  if (!options.metrics_address.empty()) replace("metrics-address", options.metrics_address);
  if (const auto port = std::exchange(options.cluster.port, std::nullopt)) {
    const auto interface = options.cluster.interface.value_or(cluster::DefaultInterface());
    CheckAddress("peer-port", {interface.address.host, *port}, running);
  }
}

session::Listener UnnamedListener(int type) {
  UniqueFd listener = UniqueFd::Checked(socket(AF_UNIX, type | SOCK_CLOEXEC, 0), "create a socket");
  // Without a name, the kernel picks one that is no file.
  const sockaddr address = {.sa_family = AF_UNIX, .sa_data = {}};
  if (bind(listener.get(), &address, sizeof(sa_family_t)) != 0 || listen(listener.get(), 0) != 0)
    ThrowSystemError(errno, "listen on a socket");
  return {std::move(listener), type};
}

}  // namespace

void DryRun(config::Store& store) {
  const config::Settings& settings = store.initial();
  const std::string socket = std::filesystem::absolute(settings.socket);
  shm::SocketAddress(shm::ControlSocket(socket));
  const shm::ConnectResult found = shm::ConnectSocket(shm::ControlSocket(socket), SOCK_STREAM);
  const bool running = found.socket || found.error == EAGAIN;
  // The service manager creates the default socket, whoever checks the file.
  if (!running && socket != shm::kSystemSocket) session::CheckSocketPath(socket);
  DaemonOptions options = DaemonOptions::Of(settings, socket);
  ReplaceAddresses(options, running);

  const UniqueFd signals = CatchSignals();
  engine::PrepareForCuda();
  engine::PrepareForUcx();
  OpenLog(settings.log_format);
  session::Listener sessions = UnnamedListener(SOCK_SEQPACKET);
  session::Listener control = UnnamedListener(SOCK_STREAM);
  const Notifier notifier;
  const Daemon daemon(options, {store, sessions, control, notifier, signals.get()});
}

}  // namespace gradbus
