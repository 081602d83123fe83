#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "tests/sim/sim.h"

namespace gradbus::sim {

// Physical GPU memory: a file of the machine's. Every holder keeps a shared lock on it, so it
// counts as in use until the last process lets go, by choice or by dying.
class Block {
 public:
  static constexpr uint64_t kGpuBytes = uint64_t{8} << 30;

  // Null if the GPU has no room.
  static std::shared_ptr<Block> Create(int gpu, uint64_t bytes);
  // Null if it is no longer in use.
  static std::shared_ptr<Block> Open(const std::string& name);
  // Null if `fd` is not from Export().
  static std::shared_ptr<Block> Import(int fd);
  static uint64_t BytesInUse(int gpu);

  Block(std::string name, int fd);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  int Export() const;
  // Records that this process has it open by IPC handle, until this object goes.
  void MarkOpened();
  bool OpenedAnywhere() const;

  const std::string name;
  const int fd;
  const int gpu;
  const uint64_t bytes;
  const uint64_t id;  // In this process.
  CUmemAllocationHandleType handle_type = CU_MEM_HANDLE_TYPE_NONE;

 private:
  int opened_ = -1;
};

}  // namespace gradbus::sim
