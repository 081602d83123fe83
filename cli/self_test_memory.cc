#include "cli/self_test_memory.h"

#include <bit>

namespace gradbus::cli {
namespace {

const gpu::Driver& TheDriver() {
  static const gpu::Driver driver = gpu::Driver::Load();
  return driver;
}

}  // namespace

std::vector<GpuUuid> SelfTestMemory::Gpus() { return TheDriver().Uuids(); }

SelfTestMemory::SelfTestMemory(const Client& client, int ordinal, Kind kind,
                               std::span<const float> values)
    : client_(client), context_(gpu::Context::Open(TheDriver(), ordinal)), count_(values.size()) {
  const gpu::Driver& cu = TheDriver();
  const size_t bytes = values.size_bytes();
  if (kind == Kind::kPlain) {
    cu.Check(cu.cuMemAlloc(&address_, bytes), "allocate GPU memory");
    client_.Share(std::bit_cast<void*>(address_));
  } else {
    range_.emplace(context_, bytes).AppendNew(bytes, "allocate GPU memory");
    address_ = range_->address();
  }
  cu.Check(cu.cuMemcpyHtoD(address_, values.data(), bytes), "copy to the GPU");
}

SelfTestMemory::~SelfTestMemory() {
  gradbus_unshare(client_.get(), std::bit_cast<void*>(address_));
  if (!range_) context_.driver->cuMemFree(address_);
}

std::span<float> SelfTestMemory::values() const {
  return {std::bit_cast<float*>(address_), count_};
}

void SelfTestMemory::CopyTo(std::span<float> values) const {
  TheDriver().Check(TheDriver().cuMemcpyDtoH(values.data(), address_, values.size_bytes()),
                    "copy from the GPU");
}

}  // namespace gradbus::cli
