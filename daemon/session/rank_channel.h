#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "base/gpu_importer.h"
#include "base/rank_port.h"
#include "shm/channel.h"

namespace gradbus::session {

// A session's buffers, by the client's numbers for them.
using Buffers = absl::flat_hash_map<uint64_t, std::shared_ptr<const Mapping>>;

// The daemon's end of a channel. It turns untrusted descriptors into checked requests.
//
// Borrows `buffers`, which must outlive it. Only the event loop calls it.
class RankChannel final : public RankPort {
 public:
  RankChannel(int file, const shm::ChannelGeometry& geometry, const Buffers& buffers, int rank,
              int world_size);

  const Request* Next() override;
  void ExpectLast() override;
  bool StreamArrived() const override;
  uint64_t StagedSteps() const override;
  void FinishSteps(uint64_t steps) override;
  void Complete(const OpStats& stats) override;
  void Fail(const Error& error) override;

  // The client has released this buffer. Keeps it for the operations on the ring that name it.
  void KeepIfNamed(uint64_t buffer, const std::shared_ptr<const Mapping>& mapping);

  // Where the client says that it last submitted. It may be any number.
  int cpu() const { return channel_.header().cpu.load(std::memory_order_relaxed); }
  void SetAsleep(bool asleep) { channel_.header().daemon_asleep.store(asleep ? 1 : 0); }
  void Heartbeat() { channel_.header().heartbeat.store(++heartbeat_, std::memory_order_relaxed); }

 private:
  struct Kept {
    std::shared_ptr<const Mapping> mapping;
    uint64_t until = 0;  // Ring position.
  };

  // One side of one tensor.
  struct Side {
    shm::BufferRef ref;
    uint64_t elements = 0;
    DataType type = DataType::kFloat32;
    const char* role = "";
    uint32_t tensor = 0;
  };

  std::byte* Resolve(const Side& side);
  const Mapping& Pin(const Side& side);
  void Place(const Side& side, int gpu);

  const shm::Channel channel_;
  const Buffers& buffers_;
  const int rank_;
  const int world_size_;

  uint64_t position_ = 0;     // Of the next descriptor to read.
  uint64_t op_position_ = 0;  // Of the current operation's.
  uint64_t completed_ = 0;
  uint64_t steps_before_ = 0;  // Staged steps of earlier operations.
  uint64_t steps_finished_ = 0;
  uint64_t heartbeat_ = 0;
  bool failed_ = false;

  Request request_;
  bool placed_ = false;  // request_.gpu is known.
  std::vector<shm::TensorDescriptor> descriptors_;
  std::vector<std::shared_ptr<const Mapping>> pinned_;  // What request_ points into.
  absl::flat_hash_map<uint64_t, Kept> kept_;
};

}  // namespace gradbus::session
