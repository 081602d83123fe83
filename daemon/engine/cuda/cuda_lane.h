#pragma once

#include <optional>
#include <span>
#include <vector>

#include "daemon/engine/cuda/device.h"
#include "daemon/engine/cuda/exchange.h"
#include "daemon/engine/cuda/options.h"
#include "daemon/engine/cuda/switchboard.h"
#include "daemon/plan/executor.h"

namespace gradbus::engine::cuda {

// The open GPUs by number; null for the others.
using Devices = std::vector<Device*>;

// Runs a group's operations on GPU memory, each as one slice: in one fused pass if all ranks share
// a GPU, and otherwise as an exchange.
class CudaLane final : public plan::Lane {
 public:
  // Borrows all three.
  CudaLane(const Devices& devices, Switchboard& board, const Options& options)
      : devices_(devices), board_(board), options_(options) {}

  uint64_t max_slice() const override { return kMaxElementsPerOp; }
  void Start(const plan::Plan& plan, std::span<const Request* const> ranks, Range steps) override;
  bool TryFinish(OpStats& stats) override;
  void Cancel() override;

 private:
  Device& DeviceOf(uint64_t rank) const { return *devices_[ranks_[rank]->gpu]; }
  RankSet RanksOn(const Device& device) const;
  void CheckDevices() const;
  Arithmetic ArithmeticOfPlan() const;
  CUdeviceptr Input(const plan::Piece& piece, int rank) const;
  CUdeviceptr Output(const plan::Piece& piece, int rank) const;
  std::vector<Move> Moves() const;
  void LaunchFused();
  bool AdvanceFused(OpStats& stats);
  [[noreturn]] void Blame(const Error& error) const;

  const Devices& devices_;
  Switchboard& board_;
  const Options& options_;

  const plan::Plan* plan_ = nullptr;
  std::span<const Request* const> ranks_;
  Launcher* launcher_ = nullptr;  // Borrowed for a fused pass.
  std::optional<Exchange> exchange_;
};

}  // namespace gradbus::engine::cuda
