#include "daemon/engine/cuda/cuda_engine.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "daemon/engine/cuda/chores.h"
#include "daemon/engine/cuda/cuda_lane.h"
#include "daemon/engine/cuda/import.h"
#include "daemon/engine/cuda/switchboard.h"

namespace gradbus::engine::cuda {
namespace {

// It is apart from the header so that the rest of the daemon sees nothing of CUDA.
class Engine final : public CudaEngine {
 public:
  Engine(Options options, std::function<void()> wake)
      : options_(std::move(options)), chores_(std::move(wake)) {}

  std::unique_ptr<plan::Lane> OpenLane(const plan::Tenant& tenant, int /*world_size*/) override {
    return std::make_unique<CudaLane>(devices_, board_, options_, tenant);
  }

  std::unique_ptr<plan::Lane> OpenLaneAcross(const plan::Tenant& tenant,
                                             plan::Post& post) override {
    return std::make_unique<CudaLane>(devices_, board_, options_, tenant,
                                      std::make_unique<FarSide>(post, board_, precedence_));
  }

  void Import(GpuShare share, std::function<void(Outcome)> done) override {
    chores_.Post([this, share = std::move(share), done = std::move(done)]() -> Chores::FollowUp {
      Device* device = nullptr;
      try {
        device = &Open(share.gpu);
        auto memory = std::make_unique<cuda::Import>(device->context(), share);
        return [this, done, device, memory = std::move(memory)]() mutable {
          done(Adopt(*device, std::move(memory)));
        };
      } catch (const Error& error) {
        return [this, done, device, error] { done(Explain(device, error)); };
      }
    });
  }

  void AwaitUnmapping(std::function<void()> done) override {
    chores_.Post([done = std::move(done)] { return done; });
  }

  bool Advance() override {
    const bool followed_up = chores_.RunFollowUps();
    return board_.Advance() || followed_up;
  }

  bool busy() const override { return !board_.quiet(); }

  std::optional<Error> Fault() const override {
    for (const Device* device : devices_) {
      if (device != nullptr && device->fault()) return device->fault();
    }
    return std::nullopt;
  }

  CudaStatus Status() const override {
    CudaStatus status = {{}, board_.connected()};
    for (const Device* device : devices_) {
      if (device == nullptr) continue;
      const auto& fault = device->fault();
      status.gpus.push_back({device->context().ordinal, device->context().uuid, device->name(),
                             device->mapped_buffers, device->mapped_bytes,
                             fault ? fault->message() : ""});
    }
    return status;
  }

 private:
  // On the chore thread.
  Device& Open(const GpuUuid& uuid) {
    for (Device& device : opened_) {
      if (device.context().uuid == uuid) return device;
    }
    const gpu::Driver& cu = LoadDriver();
    int count = 0;
    cu.Check(cu.cuDeviceGetCount(&count), "count the GPUs");
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      CUdevice device = 0;
      cu.Check(cu.cuDeviceGet(&device, ordinal), "find a GPU");
      if (cu.UuidOf(device) == uuid) return opened_.emplace_back(cu, ordinal, options_);
    }
    Throw(ErrorCode::kUnsupported,
          "gradbusd cannot see {}; start it without CUDA_VISIBLE_DEVICES, or give its container "
          "every GPU",
          uuid);
  }

  const gpu::Driver& LoadDriver() {
    try {
      return driver_ ? *driver_ : driver_.emplace(gpu::Driver::Load());
    } catch (const Error& error) {
      Throw(error.code(),
            "gradbusd cannot use GPU memory: {}; run it where the GPUs are, or pass host memory",
            error.what());
    }
  }

  void Register(Device& device) {
    const size_t number = device.context().ordinal;
    devices_.resize(std::max(devices_.size(), number + 1));
    if (std::exchange(devices_[number], &device) != nullptr) return;
    options_.log(fmt::format("opened {} ({})", device.context().uuid, device.name()));
  }

  std::shared_ptr<const Mapping> Adopt(Device& device, std::unique_ptr<cuda::Import> memory) {
    Register(device);
    ++device.mapped_buffers;
    device.mapped_bytes += memory->size;
    const auto unmap = [this, &device](const cuda::Import* dropped) {
      --device.mapped_buffers;
      device.mapped_bytes -= dropped->size;
      chores_.Post([dropped] {
        delete dropped;
        return nullptr;
      });
    };
    return std::shared_ptr<const cuda::Import>(memory.release(), unmap);
  }

  Error Explain(Device* device, const Error& error) {
    if (device == nullptr) return error;
    Register(*device);
    device->Diagnose();
    return device->fault().value_or(error);
  }

  const Options options_;
  // The chore thread's.
  std::optional<gpu::Driver> driver_;
  std::deque<Device> opened_;

  Devices devices_;
  Chores chores_;
  Switchboard board_{options_, chores_};
  Precedence precedence_;
};

}  // namespace
}  // namespace gradbus::engine::cuda

namespace gradbus::engine {

std::unique_ptr<CudaEngine> CudaEngine::Create(cuda::Options options, std::function<void()> wake) {
  return std::make_unique<cuda::Engine>(std::move(options), std::move(wake));
}

}  // namespace gradbus::engine
