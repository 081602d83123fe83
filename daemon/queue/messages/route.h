#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "daemon/engine/transport.h"
#include "daemon/queue/messages/message.h"

namespace gradbus::queue {

// Moves the matched messages from one rank to another, one at a time and in the order of matching.
// If the ranks are on two nodes, each node has a Route for its end.
//
// Host memory moves a slot's worth at a time, so that the sender's copy, the daemon's and the
// receiver's overlap. GPU memory moves as a scatter between two ranks on the CUDA engine.
class Route final : private engine::Connections {
 public:
  // The route borrows what these refer to.
  struct Dependencies {
    StagingGeometry staging;
    plan::Tenant tenant;
    engine::Engine& gpus;
    engine::MessageLink* link;  // Null unless the group spans nodes.
  };
  struct Match {
    queue::Message* send = nullptr;
    queue::Message* receive = nullptr;  // Null if the receiver is on another node.
    int receiver_gpu = kHost;
    Time when;
    GpuActivity gpu{};
  };

  // A node sends no more than this many slots' worth ahead of what the receiver has taken.
  static constexpr uint64_t kNetworkWindow = 16;

  // `remote_node` is that of the other end, or -1.
  Route(const Dependencies& dependencies, int sender, int receiver, int remote_node);
  Route(const Route&) = delete;
  Route& operator=(const Route&) = delete;
  // Stops the executor, so that nothing touches the ranks' memory afterwards.
  ~Route() override;

  void Add(const Match& match) { matches_.push_back(match); }
  // Does a bounded amount of work, and returns whether there was any. Throws if a message fails.
  bool Advance(Time now);
  // Returns the first match if it is done, and forgets it.
  std::optional<Match> TakeFinished();
  // Takes what the executor at the other end has sent to this one.
  void OnEngineMessage(uint64_t topic, uint64_t number, std::string_view bytes);

  bool empty() const { return matches_.empty(); }
  bool waits_for_gpu() const { return running_; }
  Time last_progress() const { return last_progress_; }

 private:
  const plan::Topology& topology() const override { return topology_; }
  void Send(int node, Topic topic, uint64_t number, std::string_view bytes) override;
  std::optional<Connections::Message> Take(int node, Topic topic, uint64_t number) override;

  bool AdvanceOnHost(const Match& match);
  bool RequestFills(const queue::Message& send);
  // Returns the send's next bytes, or none if they are not there yet.
  std::span<const std::byte> NextChunk(const queue::Message& send) const;
  bool Deliver(const Match& match, std::span<const std::byte> chunk);
  bool AdvanceOnGpus(const Match& match);
  void StartOnGpus(const Match& match);
  void Confirm(const queue::Message& send) const;

  const Dependencies deps_;
  const int sender_;
  const int receiver_;
  const int remote_node_;
  std::deque<Match> matches_;
  Time last_progress_;

  uint64_t requested_ = 0;  // The bytes of the first send for which slots are taken.
  std::deque<MessageEndpoint::Slot> fills_;
  std::deque<MessageEndpoint::Slot> drains_;

  plan::Topology topology_;  // Of the two ends, as ranks 0 and 1.
  std::map<std::pair<uint64_t, uint64_t>, std::string> inbox_;  // By topic and number.
  std::array<Request, 2> requests_;
  std::array<const Request*, 2> pointers_ = {requests_.data(), &requests_[1]};
  std::array<int, 2> gpus_{};
  plan::Plan plan_;
  std::unique_ptr<engine::GroupExecutor> executor_;
  bool running_ = false;
};

}  // namespace gradbus::queue
