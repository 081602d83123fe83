#include "daemon/engine/cuda/cuda_engine.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "daemon/engine/cuda/call_watchdog.h"
#include "daemon/engine/cuda/cuda_lane.h"
#include "daemon/engine/cuda/import.h"
#include "daemon/engine/cuda/switchboard.h"
#include "daemon/engine/cuda/worker_threads.h"

namespace gradbus::engine::cuda {
namespace {

// It is apart from the header so that the rest of the daemon sees nothing of CUDA.
class Engine final : public CudaEngine {
 public:
  Engine(Options options, std::function<void()> wake)
      : options_(std::move(options)), workers_(watchdog_, std::move(wake)) {
    if (options_.require_gpu) RequireGpu();
  }

  std::unique_ptr<plan::Lane> OpenLane(const plan::Tenant& tenant, int /*world_size*/) override {
    return std::make_unique<CudaLane>(devices_, board_, watchdog_, options_, tenant);
  }

  std::unique_ptr<plan::Lane> OpenLaneAcross(const plan::Tenant& tenant,
                                             plan::Post& post) override {
    return std::make_unique<CudaLane>(devices_, board_, watchdog_, options_, tenant,
                                      std::make_unique<FarSide>(post, board_, precedence_));
  }

  void Import(GpuShare share, std::function<void(Outcome)> done) override {
    const std::string queue = fmt::format("opening memory on {}", share.gpu);
    workers_.Post(
        queue,
        [this, share = std::move(share), done = std::move(done)]() -> WorkerThreads::FollowUp {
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

  void AwaitUnmapping(const GpuUuid& gpu, std::function<void()> done) override {
    workers_.Post(UnmappingQueue(gpu), [done = std::move(done)] { return done; });
  }

  bool Advance() override {
    const bool followed_up = workers_.RunFollowUps();
    if (board_.quiet()) return followed_up;
    const CallWatchdog::Call call(watchdog_, "polling NCCL");
    return board_.Advance() || followed_up;
  }

  bool busy() const override { return !board_.quiet(); }

  std::optional<Error> Fault() const override {
    for (const Device* device : devices_) {
      if (device != nullptr && device->fault()) return device->fault();
    }
    return fault_while_opening_;
  }

  CudaStatus Status() const override {
    CudaStatus status = {{}, board_.connected(), watchdog_.Overdue()};
    for (const Device* device : devices_) {
      if (device == nullptr) continue;
      const auto& fault = device->fault();
      status.gpus.push_back({device->context().ordinal, device->context().uuid, device->name(),
                             device->mapped_buffers, device->mapped_bytes,
                             fault ? fault->message() : ""});
    }
    return status;
  }

  void ReportHealthTo(std::function<void(bool)> report) override {
    watchdog_.ReportTo(std::move(report));
  }

 private:
  // Unmapping waits until the GPU is idle, so nothing else shares its queue.
  static std::string UnmappingQueue(const GpuUuid& gpu) {
    return fmt::format("unmapping memory on {}", gpu);
  }

  void RequireGpu() try { LoadDriver(); } catch (const Error& error) {
    Throw(error.code(), "require-gpu is set, but {}", error.what());
  }

  // On the worker thread that opens that GPU's memory.
  Device& Open(const GpuUuid& uuid) {
    const gpu::Driver& cu = LoadDriver();
    for (size_t ordinal = 0; ordinal < uuids_.size(); ++ordinal) {
      if (uuids_[ordinal] != uuid) continue;
      std::unique_ptr<Device>& device = opened_[ordinal];
      if (!device) device = std::make_unique<Device>(cu, static_cast<int>(ordinal), options_);
      return *device;
    }
    Throw(ErrorCode::kUnsupported,
          "gradbusd cannot see {}; start it without CUDA_VISIBLE_DEVICES, or give its container "
          "every GPU",
          uuid);
  }

  const gpu::Driver& LoadDriver() {
    const std::scoped_lock lock(loading_);
    if (driver_) return *driver_;
    try {
      const gpu::Driver cu = gpu::Driver::Load();
      uuids_ = cu.Uuids();
      opened_.resize(uuids_.size());
      return driver_.emplace(cu);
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
      workers_.Post(UnmappingQueue(device.context().uuid), [dropped] {
        delete dropped;
        return nullptr;
      });
    };
    return std::shared_ptr<const cuda::Import>(memory.release(), unmap);
  }

  Error Explain(Device* device, const Error& error) {
    if (device == nullptr) {
      // The GPU's context may be spoilt for good, as after any other fault.
      if (error.code() == ErrorCode::kGpuFailed) fault_while_opening_ = error;
      return error;
    }
    Register(*device);
    device->Diagnose();
    return device->fault().value_or(error);
  }

  const Options options_;
  CallWatchdog watchdog_{options_};

  // The worker threads'. Once the driver is loaded, only a GPU's own thread changes its entry.
  std::mutex loading_;
  std::optional<gpu::Driver> driver_;
  std::vector<GpuUuid> uuids_;
  std::vector<std::unique_ptr<Device>> opened_;

  Devices devices_;
  std::optional<Error> fault_while_opening_;
  WorkerThreads workers_;
  Switchboard board_{options_, workers_};
  Precedence precedence_;
};

}  // namespace
}  // namespace gradbus::engine::cuda

namespace gradbus::engine {

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread.
void PrepareForCuda() {
  // A trainer's settings for these would make the daemon's communicators meet at the trainer's
  // address, change which of them block, or have one thread's launches wait for each other.
  for (const char* name : {"NCCL_COMM_ID", "NCCL_COMM_BLOCKING", "CUDA_LAUNCH_BLOCKING"}) {
    unsetenv(name);
  }
  // A hardware queue for each of the daemon's streams.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8", /*replace=*/1);
  // NCCL then connects its GPUs on the worker thread that makes a communicator, and not on the
  // event loop in the first collective of each kind.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);
}
// NOLINTEND(concurrency-mt-unsafe)

std::unique_ptr<CudaEngine> CudaEngine::Create(cuda::Options options, std::function<void()> wake) {
  return std::make_unique<cuda::Engine>(std::move(options), std::move(wake));
}

}  // namespace gradbus::engine
