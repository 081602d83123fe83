#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "client/gpu/device_contexts.h"
#include "client/local_op.h"

namespace gradbus::client {

class Group;

// A collective that a CUDA graph submits again at each replay.
struct CapturedOp {
  OpSpec spec;
  uint64_t timeout_ms = 0;
  std::vector<TensorShape> shapes;
  std::vector<LocalTensor> tensors;
};

// Captures a group's collectives into CUDA graphs. Any thread may call it.
//
// A replay happens when the GPU gets to it, long after the program has gone on to submit other
// operations, so it has no fixed place among those. Replays therefore have a group of their own. In
// the graph, a side stream forks from the caller's and has two nodes:
//
//   a host function   submits the operation to that group, and subtracts 1 from its gate
//   a wait            for the gate to be 1 again, which it is once the daemon has completed all
//
// A stream that waits for the operation joins the side stream.
class GraphCapture {
 public:
  // Borrows `devices` and `context`. `replays` is the group for them, which may still be forming.
  GraphCapture(std::shared_ptr<Group> replays, DeviceContexts& devices,
               const gpu::Context& context);
  // Waits for the GPU, which may have replays queued, and leaves their group. A later replay ends
  // the process.
  ~GraphCapture();

  // Captures an operation whose stream is capturing, and returns its number, from 1. `position`
  // counts the collectives that the program has submitted without a graph.
  uint64_t Capture(LocalOp& op, uint64_t position);
  // Makes a stream of the same capture wait for an operation.
  void StreamWait(uint64_t number, void* stream);
  // Whether a stream has been told to, so that the graph keeps the operation's memory in order.
  bool IsJoined(uint64_t number) const;
  uint64_t last_number() const;

 private:
  // What the graphs share with this object, which they may outlive.
  struct Shared {
    std::mutex mutex;
    std::shared_ptr<Group> group;
  };
  // A graph owns one for each of its operations.
  struct Node {
    std::shared_ptr<Shared> shared;
    CapturedOp op;
  };
  struct Captured {
    CUevent event = nullptr;  // It follows the wait.
    bool joined = false;
  };

  static void Replay(void* node) noexcept;
  void ShareMemory(LocalOp& op);
  // Hands `node` over to the graph that `stream` captures, and forgets earlier captures.
  void AttachToGraph(CUstream stream, std::unique_ptr<Node> node);

  DeviceContexts& devices_;
  const gpu::Context& context_;
  const gpu::Driver& cu_;
  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  CUdeviceptr gate_ = 0;
  CUstream side_stream_ = nullptr;

  mutable std::mutex mutex_;
  uint64_t last_number_ = 0;
  uint64_t capture_id_ = 0;
  std::map<uint64_t, Captured> captured_;  // Those of the latest capture, by number.
};

}  // namespace gradbus::client
