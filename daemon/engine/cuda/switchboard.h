#pragma once

#include <list>
#include <memory>
#include <vector>

#include "daemon/engine/cuda/communicator.h"
#include "daemon/engine/cuda/options.h"
#include "daemon/engine/cuda/worker_threads.h"
#include "daemon/plan/executor.h"

namespace gradbus::engine::cuda {

// The communicators, one for each set of GPUs, and whose turn it is to use them. Those within
// this node belong to no group, so they stay warm when trainers restart.
//
// A GPU takes part in one collective at a time. Two at once could be launched in different orders
// on different GPUs, and deadlock. Only the event loop calls it.
class Switchboard {
 public:
  // A place in the line, for as long as it lives.
  class Turn {
   public:
    Turn(Switchboard& board, const Communicator& communicator, const plan::Claim& claim);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    // Returns whether the GPUs are this turn's. It waits only for those who want one of the same
    // GPUs.
    bool Take();
    // Lets go of them after a round that moved `bytes`, and lines up again.
    void Pass(double bytes);

   private:
    void LineUp();

    Switchboard& board_;
    const Communicator& communicator_;
    const plan::Claim claim_;
    bool taken_ = false;
    std::list<const Turn*>::iterator place_;
  };

  // Borrows both.
  Switchboard(const Options& options, WorkerThreads& workers)
      : options_(options), workers_(workers) {}
  ~Switchboard();

  // It may be still connecting, but has not failed. `devices` are in the order of their numbers.
  std::shared_ptr<Communicator> CommunicatorFor(const std::vector<Device*>& devices);
  // A new one, which the caller must abort if it spans nodes.
  std::shared_ptr<Communicator> Connect(const Devices& regions, std::optional<ncclUniqueId> id);

  // Returns whether anything changed.
  bool Advance();
  bool quiet() const;
  size_t connected() const;

 private:
  const Options& options_;
  WorkerThreads& workers_;
  std::vector<std::shared_ptr<Communicator>> communicators_;
  std::list<const Turn*> line_;
  plan::FairShare shares_;
};

}  // namespace gradbus::engine::cuda
