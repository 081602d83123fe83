#include "daemon/engine/net/ucx_transport.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/headroom.h"
#include "daemon/engine/net/ucx_executor.h"

namespace gradbus::engine {
namespace {

// Each group that spans nodes holds a connection to every other node, and some megabytes.
constexpr size_t kMaxGroups = 256;
// These include a margin for what UCX loads and starts for its first group.
constexpr uint64_t kDescriptorsPerGroup = 24;
constexpr uint64_t kBytesPerGroup = uint64_t{48} << 20;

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

// An executor whose connections the transport polls for as long as it lives.
class UcxTransport::PolledExecutor final : public net::UcxExecutor {
 public:
  PolledExecutor(UcxTransport& transport, const plan::Topology& topology, Options options)
      : UcxExecutor({*transport.ucx_, transport.host_, transport.gpus_, transport.staging_},
                    topology, std::move(options)),
        polled_(transport.connections_),
        watch_(transport.poller_, connections().descriptor(), false,
               [this] { connections().OnReadable(); }) {
    polled_.push_back(&connections());
  }
  PolledExecutor(const PolledExecutor&) = delete;
  PolledExecutor& operator=(const PolledExecutor&) = delete;
  ~PolledExecutor() override { polled_.remove(&connections()); }

 private:
  std::list<net::UcxConnections*>& polled_;
  const Poller::Watch watch_;
};

UcxTransport::UcxTransport(Poller& poller, HostEngine& host, InterNodeEngine& gpus,
                           StagingGeometry staging)
    : poller_(poller), host_(host), gpus_(gpus), staging_(staging) {}

UcxTransport::~UcxTransport() = default;

std::unique_ptr<InterNodeExecutor> UcxTransport::Open(const plan::Topology& topology,
                                                      Options options) {
  if (connections_.size() >= kMaxGroups) {
    Throw(ErrorCode::kResourceExhausted, "a daemon may be in {} groups that span nodes; leave some",
          kMaxGroups);
  }
  // UCX aborts the process on some failures, and opens its connections only later.
  uint64_t descriptors = kDescriptorsPerGroup + (2 * topology.names.size());
  for (const net::UcxConnections* each : connections_) descriptors += each->unopened_descriptors();
  RequireDescriptors(descriptors);
  RequireMemory(0, kBytesPerGroup, "connect a group");
  if (!ucx_) ucx_ = std::make_unique<net::Ucx>();
  return std::make_unique<PolledExecutor>(*this, topology, std::move(options));
}

bool UcxTransport::Advance(Time now, Milliseconds polling_time) {
  bool progressed = false;
  for (net::UcxConnections* each : connections_) progressed |= each->Advance(now, polling_time);
  return progressed;
}

Time UcxTransport::NextDeadline() const {
  Time next = kNever;
  for (const net::UcxConnections* each : connections_) next = std::min(next, each->next_probe());
  return next;
}

}  // namespace gradbus::engine
