// The limits that docs/reference.md states. Whatever passes one is refused at once.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace gradbus {

// Of one group.
inline constexpr int kMaxWorldSize = 16384;
inline constexpr int kMaxNodesPerGroup = 2048;
inline constexpr int kMaxRanksPerNode = 256;
// The status of a larger group lists only some of the ranks of other nodes.
inline constexpr int kMaxReportedRanks = 256;
inline constexpr size_t kMaxNameBytes = 255;
inline constexpr uint32_t kMaxTensorsPerOp = 8192;
// A group on one node runs this many operations on GPU memory at once.
inline constexpr uint32_t kMaxGpuOpsInFlight = 32;
// Keeps every byte count and offset far from overflowing 64 bits.
inline constexpr uint64_t kMaxElementsPerOp = uint64_t{1} << 48;
// Of one rank in one group.
inline constexpr uint32_t kMaxOpenMessages = 16384;
// The daemons of a job that can take the place of its rendezvous server.
inline constexpr size_t kMaxStandbys = 4;
inline constexpr size_t kMaxGroupsPerSession = 1024;
inline constexpr size_t kMaxBuffersPerSession = 16384;
// Of one rank in one commit.
inline constexpr size_t kMaxSnapshotBuffers = size_t{1} << 20;
// Of a virtual-memory range on a GPU. A tensor that spans more is staged.
inline constexpr size_t kMaxPartsPerBuffer = 4096;

// A job's share of the engines, on the scale of a cgroup's cpu.weight.
inline constexpr uint32_t kDefaultWeight = 100;
inline constexpr uint32_t kMaxWeight = 10000;

inline constexpr std::chrono::milliseconds kDefaultTimeout = std::chrono::minutes(30);
// Longer timeouts are cut to this, so that adding one to a clock cannot overflow.
inline constexpr std::chrono::milliseconds kMaxTimeout = std::chrono::years(10);

}  // namespace gradbus
