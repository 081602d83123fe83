#include "daemon/control/server.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <climits>
#include <ranges>
#include <utility>
#include <vector>

#include "shm/endpoint.h"

namespace gradbus::control {
namespace {

// Neither limit applies to administrators.
constexpr size_t kMaxCallers = 64;
constexpr size_t kMaxConnectionsEach = 64;

// The caller's groups are those that it had when it connected.
std::vector<gid_t> GroupsOf(int connection) {
  std::vector<gid_t> groups(NGROUPS_MAX);
  socklen_t bytes = groups.size() * sizeof(gid_t);
  if (getsockopt(connection, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &bytes) != 0) bytes = 0;
  groups.resize(bytes / sizeof(gid_t));
  return groups;
}

}  // namespace

Server::Server(HandlerFactory create_handler, Socket socket, const std::optional<TcpOptions>& tcp)
    : create_handler_(std::move(create_handler)),
      socket_(std::move(socket)),
      stop_(UniqueFd::Checked(eventfd(0, EFD_CLOEXEC), "create an eventfd")) {
  // gRPC takes its descriptors now, while there are sure to be some.
  Add({geteuid(), true}, nullptr);
  if (tcp) tcp_address_ = {tcp->address.host, Add({std::nullopt, true}, &*tcp).service->port()};
}

Server::~Server() {
  eventfd_write(stop_.get(), 1);
  if (thread_.joinable()) thread_.join();
  // A call that writes to a stopped caller ends only when its connection does.
  for (const CallerService& entry : services_) {
    for (const UniqueFd& copy : entry.connections) shutdown(copy.get(), SHUT_RDWR);
  }
}

void Server::Start() { thread_ = std::thread(&Server::Run, this); }

void Server::SetServing(bool serving) {
  const std::scoped_lock lock(mutex_);
  serving_ = serving;
  PublishHealth();
}

void Server::SetHealthy(bool healthy) {
  const std::scoped_lock lock(mutex_);
  healthy_ = healthy;
  PublishHealth();
}

void Server::PublishHealth() {
  for (const CallerService& entry : services_) entry.service->SetServing(serving_ && healthy_);
}

void Server::SetAdminGroup(std::optional<uint32_t> group) {
  const std::scoped_lock lock(mutex_);
  admin_group_ = group;
}

void Server::Run() {
  pthread_setname_np(pthread_self(), "gradbusd-accept");
  for (;;) {
    std::vector<pollfd> watched = {{stop_.get(), POLLIN, 0}, {socket_.listener, POLLIN, 0}};
    for (const CallerService& entry : services_) {
      for (const UniqueFd& copy : entry.connections) watched.push_back({copy.get(), POLLRDHUP, 0});
    }
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    if (watched[0].revents != 0) return;
    for (const pollfd& connection : watched | std::views::drop(2)) {
      if (connection.revents != 0) Forget(connection.fd);
    }
    try {
      if (UniqueFd connection = watched[1].revents != 0 ? socket_.accept() : UniqueFd())
        Admit(std::move(connection));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller finds it closed.
    }
  }
}

Caller Server::Identify(int connection) {
  const ucred peer = shm::PeerCredentials(connection);
  if (peer.uid == 0 || peer.uid == geteuid()) return {peer.uid, true};
  std::vector<gid_t> groups = GroupsOf(connection);
  groups.push_back(peer.gid);
  const std::scoped_lock lock(mutex_);
  return {peer.uid, admin_group_ && std::ranges::count(groups, *admin_group_) != 0};
}

void Server::Admit(UniqueFd connection) {
  const Caller caller = Identify(connection.get());
  const auto known = std::ranges::find(services_, caller, &CallerService::caller);
  const bool crowded = known == services_.end() ? services_.size() >= kMaxCallers
                                                : known->connections.size() >= kMaxConnectionsEach;
  if (crowded && !caller.administrator) return;
  UniqueFd copy = UniqueFd::Checked(fcntl(connection.get(), F_DUPFD_CLOEXEC, 0), "copy a socket");
  CallerService& entry = known != services_.end() ? *known : Add(caller, nullptr);
  entry.connections.push_back(std::move(copy));
  entry.service->Serve(std::move(connection));
}

Server::CallerService& Server::Add(const Caller& caller, const TcpOptions* tcp) {
  auto service = std::make_unique<Service>(create_handler_(caller), tcp);
  const std::scoped_lock lock(mutex_);
  service->SetServing(serving_ && healthy_);
  return services_.emplace_back(caller, std::move(service));
}

void Server::Forget(int connection) {
  // Ending a service waits for its calls, which may wait for the event loop, and that for the
  // mutex.
  std::list<CallerService> gone;
  const std::scoped_lock lock(mutex_);
  for (auto next = services_.begin(); next != services_.end();) {
    const auto entry = next++;
    entry->connections.remove_if([&](const UniqueFd& copy) { return copy.get() == connection; });
    if (entry->connections.empty() && entry->caller.user.value_or(geteuid()) != geteuid())
      gone.splice(gone.end(), services_, entry);
  }
}

}  // namespace gradbus::control
