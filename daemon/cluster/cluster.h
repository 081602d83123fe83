#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/rank_endpoint.h"
#include "daemon/cluster/options.h"
#include "daemon/cluster/survey.h"
#include "daemon/mailbox.h"
#include "daemon/poller.h"
#include "daemon/queue/queue.h"

namespace gradbus::cluster {

// Stands between the sessions and the queue, and takes each rank to where its job meets: the queue
// itself, or the daemon that made the ticket. Only the event loop calls it.
class Cluster : public Roster, public TicketRegistry {
 public:
  struct Hooks {
    // Adds this node's report on the job of that secret, on the event loop, in due course.
    std::function<void(const std::string&, std::shared_ptr<Survey>)> testify;
    std::function<void(uint32_t user, std::string_view)> warn;
  };

  // Borrows all but `options` and `hooks`. Throws if a port or a file of the options is unusable.
  static std::unique_ptr<Cluster> Create(Options options, queue::Queue& queue, plan::Fabric& fabric,
                                         Poller& poller, Mailbox& mailbox, Hooks hooks);

  // For the queue.
  virtual std::shared_ptr<queue::Tie> Convene(const std::string& secret,
                                              const queue::Roll& roll) = 0;

  // Hangs up because the daemon is about to exit. Peers hear no more, and so name this node.
  virtual void Disconnect() = 0;

  // Sends heartbeats, notices silence, and opens and closes ports. Call it at next_tick().
  virtual void Tick(Time now) = 0;
  Time next_tick() const { return next_tick_; }
  // Whether it is in touch with another daemon.
  virtual bool connected() const = 0;
  // Where it listens for good, or empty.
  virtual NetAddress address() const = 0;

  // Calls `survey_for` with the secret of each job that spans nodes, and asks those for reports
  // unless it returns null.
  virtual void Ask(
      const std::function<std::shared_ptr<Survey>(const std::string&)>& survey_for) = 0;

 protected:
  Time next_tick_ = kNever;
};

}  // namespace gradbus::cluster
