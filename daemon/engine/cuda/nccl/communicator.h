#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/types.h"
#include "daemon/engine/cuda/device.h"
#include "daemon/engine/cuda/driver_tasks.h"
#include "daemon/engine/cuda/options.h"
#include "gpu/nccl.h"

namespace gradbus::engine::cuda {

// One call of NCCL, in place in a block of each GPU's NCCL buffer. That block is a row of regions
// of `region_bytes`, one for each GPU; an all-reduce has only the first.
struct NcclCall {
  OpKind kind = OpKind::kAllReduce;
  DataType type = DataType::kFloat32;  // Of a reducing one, which sums.
  uint64_t region_bytes = 0;
  int root = 0;                           // The region of a broadcast.
  std::vector<MemoryPool::Block> blocks;  // One for each of the communicator's GPUs on this node.
};

bool NcclCanAdd(DataType type);

// NCCL's communicators for one set of GPUs. They never touch a client's memory: no trainer's death
// can harm them, and no abort can harm a trainer.
//
// Those that span nodes are non-blocking, since a call that waits for a lost node could not be
// aborted otherwise. Those within this node wait for nobody else, and are blocking, which spares
// NCCL starting a thread for each collective.
//
// Only the event loop calls it. Its tasks on the worker threads hold a reference.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  // Borrows all but `regions`, which has each region's GPU, or null if that is on another node.
  // Only the node of the first region goes without an `id`.
  Communicator(Devices regions, std::optional<ncclUniqueId> id, const Options& options,
               DriverTasks& tasks);

  // Call this once, first.
  void Connect();

  const Devices& regions() const { return regions_; }
  // Returns its GPUs on this node.
  const Devices& devices() const { return devices_; }
  // Returns null until the id has been made.
  const ncclUniqueId* id() const {
    return state_ == State::kCreating || failure_ || !id_ ? nullptr : &*id_;
  }
  bool idle() const { return state_ == State::kIdle; }
  bool gone() const { return state_ == State::kGone; }
  // Whether NCCL may have kernels on its GPUs.
  bool busy() const { return state_ > State::kIdle && state_ < State::kGone; }
  bool ever_connected() const { return ever_connected_; }
  // Once it is set, the communicator is being aborted and is never used again.
  const std::optional<Error>& failure() const { return failure_; }

  // Starts a call, and keeps its blocks for as long as that runs. It must be idle, and will be
  // again.
  void Start(const NcclCall& call);
  // Returns whether anything changed.
  bool Advance();
  void Abort(const Error& cause);

 private:
  enum class State : uint8_t {
    kCreating,
    kConnecting,
    kIdle,
    kLaunching,
    kRunning,
    kAborting,
    kGone
  };

  bool spans_nodes() const { return devices_.size() != regions_.size(); }
  void Enter(State state);
  void Create();
  int RegionOf(int index) const;
  ncclResult_t Enqueue(const NcclCall& call, int index) const;
  template <class Call>
  void InOneGroup(const char* action, Call call) const;
  bool CallsHaveReturned() const;
  bool StreamsAreIdle() const;

  const Devices regions_;
  Devices devices_;
  const Options& options_;
  DriverTasks& tasks_;
  const std::string sequence_;

  // While it is being created or aborted, these are a worker thread's.
  std::optional<gpu::Nccl> nccl_;
  std::optional<ncclUniqueId> id_;
  std::vector<ncclComm_t> handles_;  // By device.

  std::vector<MemoryPool::Block> blocks_;
  State state_ = State::kCreating;
  Time deadline_ = kNever;
  bool ever_connected_ = false;
  std::optional<Error> failure_;
};

}  // namespace gradbus::engine::cuda
