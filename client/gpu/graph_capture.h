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
// operations, so its number among those is unknown. Replays therefore have a group of their own. In
// the graph, a side stream forks from the caller's and has these nodes:
//
//   an event wait     for the graphs that were launched earlier, and the inputs of eager operations
//   a host function   waits for those operations, submits this one, and subtracts 1 from the gate
//   a wait            for the gate to be 1 again, which it is once the daemon has completed all
//   an event record   for the later graphs and eager operations to wait for
//
// The event is external to the graph, so it takes effect at each launch. All collectives thus run
// in the order in which the program submits or launches them, whatever their streams. A stream that
// waits for the operation joins the side stream.
class GraphCapture {
 public:
  // Borrows all but `replays`, which is the group for them and may still be forming.
  GraphCapture(const Group& original, std::shared_ptr<Group> replays, DeviceContexts& devices,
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

  // These order an eager operation among the replays, under the group's submit lock. The first
  // returns a stream that follows `stream` and the graphs launched so far. The second has later
  // graphs follow that stream, and the operation with that number.
  CUstream FollowReplays(CUstream stream);
  void PrecedeReplays(uint64_t sequence);
  CUstream eager_stream() const { return eager_stream_; }

 private:
  // What the graphs share with this object, which they may outlive.
  struct Shared {
    std::mutex mutex;
    std::shared_ptr<Group> group;
    const Group* original = nullptr;  // It lives for as long as `group` is set.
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
  // Hands `node` over to the graph that `stream` captures, and forgets earlier captures. Returns
  // whether it is that graph's first.
  bool AttachToGraph(CUstream stream, std::unique_ptr<Node> node);

  DeviceContexts& devices_;
  const gpu::Context& context_;
  const gpu::Driver& cu_;
  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  CUdeviceptr header_ = 0;  // That of the replays' channel.
  CUstream side_stream_ = nullptr;
  CUstream eager_stream_ = nullptr;
  CUevent eager_inputs_ = nullptr;
  CUevent order_ = nullptr;  // It is never destroyed, since graphs may outlive this object.

  mutable std::mutex mutex_;
  uint64_t last_number_ = 0;
  uint64_t capture_id_ = 0;
  std::map<uint64_t, Captured> captured_;  // Those of the latest capture, by number.
};

}  // namespace gradbus::client
