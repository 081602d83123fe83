#include "daemon/engine/net/network_transport.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/headroom.h"
#include "daemon/engine/net/network_group.h"
#include "daemon/engine/net/tcp_endpoints.h"

namespace gradbus::engine {
namespace {

using HostTransport = net::Options::HostTransport;

// Each group that spans nodes holds some connections, and some megabytes.
constexpr size_t kMaxGroups = 256;
constexpr uint64_t kBytesPerGroup = uint64_t{48} << 20;
// A group leaves this many free, so that those that have formed can still open their connections.
constexpr uint64_t kSpareDescriptors = 16;
// This includes a margin for what UCX loads and starts for its first group.
constexpr uint64_t kUcxDescriptorsPerGroup = 24;
// A group's every node may connect at once. Beyond that, the oldest connection gives way.
constexpr size_t kMaxUnproved = size_t{2} * kMaxNodesPerGroup;

}  // namespace

void PrepareForUcx() {
  std::vector<std::pair<const char*, const char*>> defaults = {
      {"UCX_TLS", "tcp,ib"},
      {"UCX_MODULES", "ib,mlx5,efa"},
      // The event loop must not wait for a connection.
      {"UCX_TCP_CONN_NB", "y"},
      {"UCX_TCP_BRIDGE_ENABLE", "y"},
      // A step fits in one write.
      {"UCX_TCP_TX_SEG_SIZE", "260K"},
      {"UCX_TCP_RX_SEG_SIZE", "260K"},
      // On the heap, its buffers would stay resident after their group has gone.
      {"UCX_TCP_ALLOC", "mmap"},
      // The daemon's signals, files and log are its own.
      {"UCX_HANDLE_ERRORS", "none"},
      {"UCX_DEBUG_SIGNO", "0"},
      {"UCX_VFS_ENABLE", "n"},
      {"UCX_LOG_FILE", "stderr"},
      {"UCX_LOG_LEVEL", "error"},
  };
  if (net::RdmaPorts().empty()) {
    // TCP registers no memory, and hooking mmap() for that takes a third of a second.
    defaults.emplace_back("UCX_MEM_EVENTS", "n");
    defaults.emplace_back("UCX_ALLOC_PRIO", "mmap");
    // Over TCP, a rendezvous costs more than the copy that it saves.
    defaults.emplace_back("UCX_RNDV_THRESH", "inf");
  }
  for (const auto& [name, value] : defaults) {
    setenv(name, value, /*replace=*/0);  // NOLINT(concurrency-mt-unsafe): there is no other thread.
  }
}

std::vector<std::string> ProbeUcx() {
  const net::Ucx loaded;
  return net::RdmaPorts();
}

// A group whose connections the transport polls for as long as it lives.
class NetworkTransport::PolledGroup final : public net::NetworkGroup {
 public:
  // These point into the base class.
  struct Parts {
    net::TcpEndpoints& tcp;
    net::UcxEndpoints* ucx;
  };

  PolledGroup(NetworkTransport& transport, const Options& options, Parts its_parts,
              std::unique_ptr<net::Endpoints> tcp, std::unique_ptr<net::UcxEndpoints> ucx)
      : NetworkGroup({transport.host_, transport.gpus_, transport.options_.staging,
                      transport.options_.allows_plain_text()},
                     options, std::move(tcp), std::move(ucx)),
        parts(its_parts),
        transport_(transport),
        id_(options.group_id) {
    if (parts.ucx != nullptr) {
      watch_.emplace(transport.poller_, parts.ucx->descriptor(), false,
                     [this] { parts.ucx->OnReadable(); });
    }
    transport_.groups_[id_] = this;
  }
  PolledGroup(const PolledGroup&) = delete;
  PolledGroup& operator=(const PolledGroup&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory would throw.
  ~PolledGroup() override {
    transport_.groups_.erase(id_);
    transport_.closed_groups_.push_back(id_);
    if (transport_.closed_groups_.size() > kMaxGroups) transport_.closed_groups_.pop_front();
  }

  const Parts parts;

 private:
  NetworkTransport& transport_;
  const std::string id_;
  std::optional<Poller::Watch> watch_;
};

NetworkTransport::NetworkTransport(Poller& poller, HostEngine& host, InterNodeEngine& gpus,
                                   net::Options options)
    : poller_(poller),
      host_(host),
      gpus_(gpus),
      options_(std::move(options)),
      wants_ucx_(options_.host_transport == HostTransport::kUcx ||
                 (options_.host_transport == HostTransport::kAuto && options_.allows_plain_text() &&
                  !net::RdmaPorts().empty())),
      sockets_watch_(poller, sockets_.fd(), false, [this] { sockets_.Poll(Time()); }) {
  if (options_.tls) tls_.emplace(*options_.tls);
}

NetworkTransport::~NetworkTransport() = default;

std::unique_ptr<net::UcxEndpoints> NetworkTransport::OpenUcx(int here) try {
  if (!wants_ucx_) return nullptr;
  if (!ucx_) {
    auto loaded = std::make_unique<net::Ucx>();
    loaded->Start(/*any_transport=*/options_.host_transport == HostTransport::kUcx);
    ucx_ = std::move(loaded);
  }
  return std::make_unique<net::UcxEndpoints>(*ucx_, here);
} catch (const Error& error) {
  if (options_.host_transport == HostTransport::kUcx) throw;
  options_.warn(fmt::format("host memory goes over TCP and not RDMA: {}", error.what()));
  wants_ucx_ = false;
  return nullptr;
}

std::unique_ptr<InterNodeGroup> NetworkTransport::Open(Options options) {
  if (groups_.size() >= kMaxGroups) {
    Throw(ErrorCode::kResourceExhausted, "a daemon may be in {} groups that span nodes; leave some",
          kMaxGroups);
  }
  if (groups_.contains(options.group_id)) ThrowBadMessage();
  const int here = options.topology->here;
  const size_t neighbours = plan::NodeTree(options.topology->nodes(), here).Neighbours().size();
  // UCX aborts the process on some failures, and opens its connections only later.
  RequireDescriptors(kSpareDescriptors + neighbours +
                     (wants_ucx_ ? kUcxDescriptorsPerGroup + (2 * neighbours) : 0));
  RequireMemory(0, kBytesPerGroup, "connect a group");
  std::unique_ptr<net::UcxEndpoints> ucx = OpenUcx(here);
  auto tcp = std::make_unique<net::TcpEndpoints>(
      net::TcpEndpoints::Dependencies{sockets_, tls_ ? &*tls_ : nullptr, used_}, options);
  const PolledGroup::Parts parts = {*tcp, ucx.get()};
  auto group = std::make_unique<PolledGroup>(*this, options, parts, std::move(tcp), std::move(ucx));
  for (auto next = accepted_.begin(); next != accepted_.end();) {
    const auto accepted = next++;
    if (accepted->handshake->needs_secret()) AdvanceHandshake(accepted);
  }
  return group;
}

void NetworkTransport::Accept(UniqueFd socket) try {
  if (accepted_.size() == kMaxUnproved) accepted_.pop_front();
  // It is listed only once nothing can fail any more.
  std::list<Accepted> added(1);
  const auto accepted = added.begin();
  accepted->handshake =
      std::make_unique<net::DataHandshake>(std::move(socket), tls_ ? &*tls_ : nullptr);
  accepted->watch.emplace(sockets_, accepted->handshake->stream().descriptor(), false,
                          [this, accepted] { AdvanceHandshake(accepted); });
  accepted->deadline = Clock::now() + options_.timeout;
  accepted_.splice(accepted_.end(), added);
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the other end finds it closed.
}

void NetworkTransport::AdvanceHandshake(std::list<Accepted>::iterator accepted) {
  used_ = true;
  net::DataHandshake& handshake = *accepted->handshake;
  std::unique_ptr<net::DataHandshake> proved;
  PolledGroup* group = nullptr;
  try {
    bool open = handshake.Advance();
    const std::string id(handshake.hello().group.begin(), handshake.hello().group.end());
    if (const auto found = groups_.find(id); found != groups_.end()) group = found->second;
    if (handshake.needs_secret() && group != nullptr) {
      handshake.SetSecret(group->parts.tcp.secret());
      open = handshake.Advance();
    }
    if (!open && std::ranges::count(closed_groups_, id) == 0) {
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a listed connection has its watch.
      return accepted->watch->AwaitWritable(handshake.stream().awaits_writable());
    }
    accepted->watch.reset();
    if (open) proved = std::move(accepted->handshake);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a stranger is told nothing.
  }
  accepted_.erase(accepted);
  try {
    if (proved && group != nullptr) group->parts.tcp.Adopt(std::move(proved));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the other end finds it closed.
  }
}

bool NetworkTransport::Advance(Time now, Milliseconds polling_time) {
  if (std::exchange(used_, false)) last_use_ = now;
  bool progressed = now - last_use_ < polling_time && sockets_.Poll(Time());
  for (const auto& [id, group] : groups_) {
    progressed |= group->parts.tcp.ReportFailedConnects();
    if (group->parts.ucx != nullptr) progressed |= group->parts.ucx->Advance(now, polling_time);
    if (now < group->connections().next_probe()) continue;
    // What has come while the loop was busy must not count as silence.
    sockets_.Poll(Time());
    group->connections().Probe(now);
    progressed = true;
  }
  while (!accepted_.empty() && now >= accepted_.front().deadline) accepted_.pop_front();
  return progressed;
}

Time NetworkTransport::NextDeadline() const {
  Time next = accepted_.empty() ? kNever : accepted_.front().deadline;
  for (const auto& [id, group] : groups_) next = std::min(next, group->connections().next_probe());
  return next;
}

}  // namespace gradbus::engine
