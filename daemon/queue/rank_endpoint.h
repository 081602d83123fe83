#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "daemon/queue/group_member.h"
#include "daemon/queue/message_endpoint.h"
#include "plan/request.h"

namespace gradbus {

// A group member on this node, from which the queue takes operations and to which it reports their
// progress. Only the event loop calls it, and nothing blocks.
class RankEndpoint : public GroupMember {
 public:
  RankEndpoint* endpoint() final { return this; }

  // Returns the operation after the last that it has returned, or null if the rank has submitted
  // none. The request and the memory it names stay valid until its Complete(), or Fail(). Throws if
  // the rank submitted something invalid, and must not be called after that.
  //
  // The other calls are about the current operation, which is the oldest that is unfinished, or the
  // one that many `ahead` of it.
  virtual const Request* Next() = 0;
  // Tells the rank that every other rank has already submitted its next operation.
  virtual void ExpectLast() = 0;
  // Whether the rank's stream has reached an operation that is on a GPU.
  virtual bool StreamArrived(size_t ahead) const = 0;
  // Whether a thread or a stream of the rank waits for an operation, or for a later one.
  virtual bool Awaits(size_t /*ahead*/) const { return true; }
  // Must be called, in their order, before operations write anything. If it returns false, the rank
  // has given up on the daemon and takes its buffers to be untouched.
  virtual bool Begin(size_t ahead) = 0;
  // Returns how many steps of the current operation the rank claims to have staged.
  virtual uint64_t StagedSteps() const = 0;
  // Hands back the staging slots of the current operation's first `steps` steps.
  virtual void FinishSteps(uint64_t steps) = 0;
  // Signals the current operation's fence.
  virtual void Complete(const OpResult& result) = 0;

  // Gives a rank that has just joined what all ranks of its group get.
  virtual void ShareExchange(const std::shared_ptr<ExchangeFile>& /*exchange*/) {}
  // Tells the rank, before it is admitted, that its group has no rank on another node.
  virtual void AllowExchange() {}
  // Answers the current operation's offer to run in the exchange. Begin() must come before a yes.
  virtual void DecideExchange(bool /*exchanges*/) {}
  // Has the rank's library act on that answer, unless a thread of the program does.
  virtual void WakeIfUnattended() {}
  struct ExchangeReport {
    uint64_t progress = 0;         // It grows alike on all ranks.
    std::optional<OpStats> stats;  // The rank's share, once it has finished the operation.
  };
  // Returns what the rank claims to have done in the exchange.
  virtual ExchangeReport ReadExchange() const { return {}; }

  // Returns the rank's mailbox, or null until it has posted a message. Close() leaves it open.
  virtual MessageEndpoint* mailbox() { return nullptr; }

  // Tells the rank whether the queue has stopped polling it. If so, it rings its doorbell for
  // whatever it submits or stages.
  virtual void SetAsleep(bool asleep) = 0;
  // Returns the CPU from which the rank claims to have submitted last. It may be any number.
  virtual int cpu() const = 0;
  // Returns how many unfinished operations the rank claims to have.
  virtual uint64_t Backlog() const { return 0; }
};

}  // namespace gradbus
