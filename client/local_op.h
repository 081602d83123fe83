// Checks a caller's gradbus_op, and finds the bytes of each tensor that this rank reads and writes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/join_request.h"
#include "base/operation.h"
#include "client/include/gradbus.h"

namespace gradbus::client {

// This rank's memory for a tensor's input, output or accumulator. `data` is null if it has none.
template <class Byte>
struct Side {
  Byte* data = nullptr;
  uint64_t bytes = 0;
};

struct LocalTensor {
  Side<const std::byte> input;
  Side<std::byte> output;
  Side<std::byte> accumulator;
  bool in_place = false;  // Each element's input and output share one address.
};

// Returns the default chunk length: the smallest with which `owners` chunks cover `count` elements.
inline uint64_t DefaultChunk(uint64_t count, uint64_t owners) {
  return count == 0 ? 0 : ((count - 1) / owners) + 1;
}

[[noreturn]] void ThrowMixedMemory();

// One rank's checked copy of an operation. It is reused, so that reading one allocates nothing.
class LocalOp {
 public:
  LocalOp(int rank, int world_size);

  void SetAssignment(const RankAssignment& assignment) {
    rank_ = assignment.rank;
    world_size_ = assignment.world_size;
  }

  // Replaces the contents with the caller's operation. Throws if that is invalid.
  void Read(const gradbus_op* from);
  // Throws if an output overlaps anything but its own input, in place.
  void CheckOverlap();

  const OpSpec& spec() const { return spec_; }
  // Returns the envelope of a send or a receive.
  const Envelope& envelope() const { return envelope_; }
  uint64_t timeout_ms() const { return timeout_ms_; }
  void* stream() const { return stream_; }
  // Returns the address of some input or output, or null if this rank has no elements.
  const void* AnyMemory() const;
  uint64_t total_elements() const { return total_elements_; }
  const std::vector<TensorShape>& shapes() const { return shapes_; }
  const std::vector<LocalTensor>& tensors() const { return tensors_; }

 private:
  struct Extent {
    Range addresses;
    uint32_t tensor = 0;
    bool written = false;
    const char* role = "";
  };

  TensorShape ShapeOf(const gradbus_tensor& tensor, int root) const;
  void ReadMessage(const gradbus_op& op);
  void MeasureTensor(size_t index);

  int rank_;
  int world_size_;
  OpSpec spec_;
  Envelope envelope_;
  uint64_t timeout_ms_ = 0;
  void* stream_ = nullptr;
  uint64_t total_elements_ = 0;
  std::vector<TensorShape> shapes_;
  std::vector<LocalTensor> tensors_;
  std::vector<Extent> extents_;
};

}  // namespace gradbus::client
