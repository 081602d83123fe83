#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "base/unique_fd.h"
#include "daemon/control/service.h"

namespace gradbus::control {

// Takes the control socket's connections on a thread of its own, learns from the kernel who is
// calling, and hands each to that caller's service. Any thread may call it, and none waits long.
class Server {
 public:
  struct Socket {
    int listener = -1;
    std::function<UniqueFd()> accept;
  };

  using HandlerFactory = std::function<std::shared_ptr<grpc::Service>(const Caller&)>;

  // Borrows the listener. Nobody is served on the socket until Start().
  Server(HandlerFactory create_handler, Socket socket, const std::optional<TcpOptions>& tcp);
  ~Server();

  void Start();
  NetAddress tcp_address() const { return tcp_address_; }
  // The health service says SERVING while both of these are true.
  void SetServing(bool serving);
  void SetHealthy(bool healthy);
  // Takes effect for later connections.
  void SetAdminGroup(std::optional<uint32_t> group);

 private:
  struct CallerService {
    Caller caller;
    std::unique_ptr<Service> service;
    std::list<UniqueFd> connections;  // Duplicates of the caller's sockets, to see when they close.
  };

  void PublishHealth();
  void Run();
  Caller Identify(int connection);
  void Admit(UniqueFd connection);
  CallerService& Add(const Caller& caller, const TcpOptions* tcp);
  void Forget(int connection);

  const HandlerFactory create_handler_;
  const Socket socket_;
  const UniqueFd stop_;
  NetAddress tcp_address_;

  std::mutex mutex_;
  bool serving_ = true;
  bool healthy_ = true;
  std::optional<uint32_t> admin_group_;
  // Only the thread changes it, under the mutex. The daemon's own user and TCP stay for good.
  std::list<CallerService> services_;
  std::thread thread_;
};

}  // namespace gradbus::control
