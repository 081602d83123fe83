#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "base/join_request.h"
#include "client/cpu_spreader.h"
#include "plan/plan.h"
#include "shm/exchange.h"

namespace gradbus::client {

// Runs a collective on ordinary memory in the ranks themselves, once the daemon has matched it.
// Staging would copy every element twice and reduce it in a third pass. Here each rank reduces its
// own part where it lies, and copies only the rest. No process touches another's memory.
//
// The operation is cut into the same tasks as on the host engine, so that its results and its
// statistics have the same bits. The tasks form one section for each rank, and a round takes the
// next task of each section. Each task has a worker. In a round, every rank
//
//   publishes   copies its inputs of the others' tasks into its cells,
//   computes    runs its own tasks, and writes what the others need of the results into cells,
//   collects    copies its outputs of the others' tasks out of those cells.
//
// A phase begins once all ranks have finished the one before it. So if the operation stops, the
// ranks that have done the fewest phases are at fault. One thread at a time may call it.
class Exchange {
 public:
  // A rank's memory for one tensor.
  struct Memory {
    const std::byte* input = nullptr;
    std::byte* output = nullptr;
  };

  // Maps `file`, which was made for a group of that size.
  Exchange(int file, StagingGeometry staging, int world_size);

  // Returns whether ranks can run such an operation, and would be quicker at it than the daemon.
  static bool Suits(const OpSpec& spec, std::span<const TensorShape> shapes, const Steps& steps,
                    int world_size);

  // An operation is one AddTensor() for each tensor, Start(), and Advance() until it is done.
  void AddTensor(const TensorShape& shape, Memory memory);
  void Start(const OpSpec& spec, const RankAssignment& assignment);
  // Runs one phase, and returns whether there was one that did not have to wait for other ranks.
  bool Advance();
  bool running() const { return running_; }
  // Returns how many phases this rank has finished in all operations.
  uint64_t progress() const { return next_[0] + next_[1] + next_[2]; }
  // Returns this rank's share of the statistics of the last operation.
  const OpStats& stats() const { return stats_; }

  // It is notified whenever another phase may be able to begin. Any thread may use it.
  shm::Signal& signal() const { return segment_.header().signal; }

 private:
  struct Task {
    uint64_t number = 0;
    Range positions;
    uint64_t round = 0;
    int section = 0;
    int worker = 0;
    // Whose cell takes the result. A sum replaces an input, whose lines the worker has just read.
    int result_rank = 0;
  };

  bool AllHaveFinished(shm::Phase phase, uint64_t rounds) const;
  bool MayBegin(shm::Phase phase) const;
  void Run(shm::Phase phase, uint64_t round);
  void Compute(const Task& task);
  void Finish();
  void FindOwnCpu();
  // Returns whether this rank's output of the piece is better written with non-temporal stores.
  bool BypassesCache(const plan::Piece& piece) const;

  // These return where a piece begins in a cell of `rank`, and in this rank's own memory.
  std::byte* InCell(int rank, const Task& task, const plan::Piece& piece) const;
  const std::byte* InInput(const plan::Piece& piece) const;
  std::byte* InOutput(const plan::Piece& piece) const;

  const StagingGeometry staging_;
  const shm::ExchangeSegment segment_;
  int rank_ = 0;
  int world_size_ = 0;
  std::array<uint64_t, 3> next_{};  // The next round of each phase.

  bool running_ = false;
  std::vector<TensorShape> shapes_;
  std::vector<Memory> memory_;
  plan::Plan plan_;
  size_t element_bytes_ = 0;
  bool outgrows_cache_ = false;
  uint64_t tasks_ = 0;
  Range rounds_;
  OpStats stats_;
  CpuSpreader spreader_;
};

}  // namespace gradbus::client
