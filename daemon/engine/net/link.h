#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "daemon/engine/net/ucx.h"
#include "daemon/plan/crossing.h"

namespace gradbus::engine::net {

// One group's connections to its other nodes: a UCX worker of its own, so that closing it ends
// every transfer whatever the peers do, and no group's data ever queues behind another's.
//
// A broken connection is only a silent one. The cluster hears first which node is gone, whereas a
// connection also breaks when a healthy peer tidies up. Only the event loop calls it.
class Link final : public plan::Post {
 public:
  // Borrows `ucx`.
  Link(Ucx& ucx, plan::Layout layout, const plan::Path& path);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() override;

  std::string address() const;
  // Notes that were sent before go out now.
  void Connect(const std::vector<std::string_view>& addresses);

  const plan::Layout& layout() const override { return layout_; }
  void Send(int node, Topic topic, uint64_t number, std::string_view bytes) override;
  std::optional<Note> Take(int node, Topic topic, uint64_t number) override;
  std::vector<Note> TakeAll(Topic topic, uint64_t number) override;
  bool Has(int node, Topic topic, uint64_t number) const;

  // Bulk data. `pending` counts a transfer until it has succeeded. Both it and the memory must last
  // until then, or as long as the link. A message finds its receiver by `number`, below 2^48.
  void Transmit(int node, uint64_t number, std::span<const std::byte> bytes, int& pending);
  void Receive(int node, uint64_t number, std::span<std::byte> bytes, int& pending);

  // While it watches, peers that send nothing are asked for a sign of life.
  void Watch(bool watching);
  // Throws once a peer has given none.
  void CheckPeers() const;

  // For the network. Progress() returns whether anything happened, and Arm() whether the descriptor
  // will tell of whatever happens next.
  int descriptor() const;
  bool Progress();
  bool Arm();
  Time next_probe() const { return next_probe_; }
  void Probe(Time now);

  std::function<void()> on_use = [] {};  // Progress() is needed.
  std::function<void()> on_event = [] {};
  std::function<std::string(std::string_view)> on_question;

 private:
  struct Header {
    uint64_t number;
    uint32_t node;
    uint32_t topic;
  };
  struct Letter {
    Header header;
    std::string bytes;
  };
  struct Peer {
    ucp_ep_h endpoint = nullptr;
    ucs_status_t fault = UCS_OK;
    std::vector<std::unique_ptr<Letter>> unsent;
    uint64_t transmissions = 0;
    bool heard = false;   // Since the last probe.
    Time asked = kNever;  // Unless it has been heard since.
  };
  // What a request of UCX's stands for.
  struct Transfer {
    int node = 0;
    int* pending = nullptr;
    std::unique_ptr<Letter> letter;
    bool incoming = false;
  };

  void Dispatch(int node, std::unique_ptr<Letter> letter);
  void Track(ucs_status_ptr_t request, Transfer transfer);
  void OnDone(void* request, ucs_status_t status);
  void OnLetter(const Header& header, std::string_view bytes);
  ucp_request_param_t SendParameters();

  Ucx& ucx_;
  const plan::Layout layout_;
  const Milliseconds timeout_;
  const std::vector<int> others_;
  ucp_worker_h worker_ = nullptr;
  bool connected_ = false;
  std::vector<Peer> peers_;  // By node.
  std::unordered_map<void*, Transfer> transfers_;
  std::map<std::tuple<Topic, uint64_t, int>, Note> notes_;
  bool eventful_ = false;
  Time next_probe_ = kNever;
  std::optional<Error> silence_;
};

}  // namespace gradbus::engine::net
