#include "daemon/engine/net/network.h"

#include <algorithm>
#include <cstdlib>
#include <utility>
#include <vector>

#include "daemon/engine/net/net_crossing.h"

namespace gradbus::engine {
namespace {

// Each has a connection to every other node of its group, and some megabytes.
constexpr size_t kMaxLinks = 256;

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

// A crossing whose link the network polls.
class Network::Member final : public net::NetCrossing {
 public:
  Member(Network& network, const plan::Layout& layout, const plan::Path& path)
      : NetCrossing({*network.ucx_, network.host_, network.gpus_, network.staging_}, layout, path),
        members_(network.members_),
        watch_(network.poller_, link().descriptor(), false, [this] { used_ = true; }),
        place_(members_.insert(members_.end(), this)) {
    link().on_use = [this] { used_ = true; };
  }
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member() override { members_.erase(place_); }

  bool Advance(Time now, Milliseconds wakefulness) {
    if (std::exchange(used_, false)) {
      awake_ = true;
      last_work_ = now;
    }
    const bool due = now >= link().next_probe();
    if (!awake_ && !due) return false;
    const bool progressed = link().Progress();
    // Also on a busy link, where one peer's traffic must not hide another's silence.
    if (due) link().Probe(now);
    if (progressed) return used_ = true;
    if (now - last_work_ < wakefulness) return due;
    awake_ = !link().Arm();
    return awake_ || due;
  }

 private:
  std::list<Member*>& members_;
  const Poller::Watch watch_;
  const std::list<Member*>::iterator place_;
  bool used_ = true;
  bool awake_ = false;
  Time last_work_;
};

Network::Network(Poller& poller, HostEngine& host, plan::FarExecutor& gpus, StagingGeometry staging)
    : poller_(poller), host_(host), gpus_(gpus), staging_(staging) {}

Network::~Network() = default;

std::unique_ptr<plan::Crossing> Network::Open(const plan::Layout& layout, const plan::Path& path) {
  if (members_.size() >= kMaxLinks) {
    Throw(ErrorCode::kResourceExhausted, "a daemon may be in {} groups that span nodes; leave some",
          kMaxLinks);
  }
  if (!ucx_) ucx_ = std::make_unique<net::Ucx>();
  return std::make_unique<Member>(*this, layout, path);
}

bool Network::Advance(Time now, Milliseconds wakefulness) {
  bool progressed = false;
  for (Member* member : members_) progressed |= member->Advance(now, wakefulness);
  return progressed;
}

Time Network::NextDeadline() const {
  Time next = kNever;
  for (Member* member : members_) next = std::min(next, member->link().next_probe());
  return next;
}

}  // namespace gradbus::engine
