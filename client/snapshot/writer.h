#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "client/snapshot/buffer.h"
#include "client/snapshot/file.h"
#include "client/snapshot/peers.h"
#include "client/snapshot/placement.h"

namespace gradbus::client::snapshot {

// Writes one rank's part of one commit: its own file, and the mirrors that it holds for others.
class Writer {
 public:
  struct Task {
    std::shared_ptr<Group> group;
    Nodes nodes;
    FileHeader header;
    FilePlan plan;
    // Returns an invalidated file of at least that size. Index 0 is the rank's own, and mirrors
    // follow. The writer's thread calls it too.
    std::function<File&(size_t index, uint64_t bytes)> prepare_file;
  };

  // Copies the buffers that the program may change at once, and starts a thread for the rest.
  // Borrows `devices`.
  Writer(Task task, DeviceContexts& devices);
  // Gives the mirrors a few seconds to finish, and then aborts the group.
  ~Writer();

  // Becomes ready once the program's buffers are not read any more.
  std::shared_future<void> copied() const { return copied_; }
  // Becomes ready once the thread is done, with its error if it had one.
  std::shared_future<void> finished() const { return finished_; }

 private:
  void Copy(bool background);
  void Run(const std::stop_token& stop);
  void Mirror(Peers& peers);

  // What a rank tells the holder of its mirror before it sends the file.
  struct MirrorSize {
    uint64_t bytes = 0;
    uint64_t entries = 0;
  };

  const Task task_;
  DeviceContexts& devices_;
  File& file_;
  const MirrorSize own_size_;
  std::vector<MirrorSize> mirror_sizes_;
  std::promise<void> copying_;
  std::promise<void> finishing_;
  const std::shared_future<void> copied_ = copying_.get_future();
  const std::shared_future<void> finished_ = finishing_.get_future();
  std::jthread thread_;
};

}  // namespace gradbus::client::snapshot
