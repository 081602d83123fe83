#include "daemon/engine/cuda/cuda_engine.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "daemon/engine/cuda/call_watchdog.h"
#include "daemon/engine/cuda/cuda_executor.h"
#include "daemon/engine/cuda/driver_tasks.h"
#include "daemon/engine/cuda/import.h"
#include "daemon/engine/cuda/nccl/communicator_pool.h"
#include "daemon/engine/cuda/peer/peer_access.h"

namespace gradbus::engine::cuda {
namespace {

// The implementation is not in the header, so that the rest of the daemon sees nothing of CUDA.
class CudaEngineImpl final : public CudaEngine {
 public:
  CudaEngineImpl(Options options, TaskQueue& loop)
      : options_(std::move(options)), tasks_(loop, watchdog_) {
    if (options_.require_gpu) RequireGpu();
  }

  std::unique_ptr<GroupExecutor> CreateExecutor() override { return MakeExecutor(nullptr); }
  std::unique_ptr<GroupExecutor> CreateExecutor(Connections& connections) override {
    return MakeExecutor(std::make_unique<Bootstrap>(connections, communicators_, launch_order_));
  }

  std::vector<int> LocateGpus(const Work& work) const override {
    std::vector<int> places = LocalCliques(work, devices_, options_);
    for (size_t index = 0; index < places.size(); ++index)
      places[index] = (places[index] * kMaxGpusPerNode) + work.requests[index]->gpu;
    return places;
  }

  void Import(GpuShare share, std::function<void(Outcome)> done) override {
    const std::string sequence = fmt::format("opening memory on {}", share.gpu);
    tasks_.Post(
        sequence,
        [this, share = std::move(share), done = std::move(done)]() -> DriverTasks::FollowUp {
          Device* device = nullptr;
          try {
            device = &Open(share.gpu);
            auto memory = std::make_unique<cuda::Import>(device->context(), share);
            peer_access_.Add(*memory, *device);
            return [this, done, device, memory = std::move(memory)]() mutable {
              done(TrackMapping(*device, std::move(memory)));
            };
          } catch (const Error& error) {
            return [this, done, device, error] { done(Explain(device, error)); };
          }
        });
  }

  void AwaitUnmapping(const GpuUuid& gpu, std::function<void()> done) override {
    tasks_.Post(UnmappingSequence(gpu), [done = std::move(done)] { return done; });
  }

  bool Advance() override {
    if (communicators_.idle()) return false;
    const CallWatchdog::Call call(watchdog_, "polling NCCL");
    return communicators_.Advance();
  }

  bool busy() const override { return !communicators_.idle(); }

  std::optional<Error> Fault() const override {
    for (const Device* device : devices_) {
      if (device != nullptr && device->fault()) return device->fault();
    }
    return fault_while_opening_;
  }

  CudaStatus Status() const override {
    CudaStatus status = {{}, communicators_.connected(), watchdog_.Overdue()};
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
  std::unique_ptr<GroupExecutor> MakeExecutor(std::unique_ptr<Bootstrap> bootstrap) {
    return std::make_unique<CudaExecutor>(
        CudaExecutor::Dependencies{options_, devices_, watchdog_, communicators_, nccl_scheduler_,
                                   peer_scheduler_},
        std::move(bootstrap));
  }

  // Unmapping waits until the GPU is idle, so nothing else shares its sequence.
  static std::string UnmappingSequence(const GpuUuid& gpu) {
    return fmt::format("unmapping memory on {}", gpu);
  }

  void RequireGpu() try { LoadDriver(); } catch (const Error& error) {
    Throw(error.code(), "require-gpu is set, but {}", error.what());
  }

  // Opens the GPU if need be. It runs in the sequence that opens that GPU's memory.
  Device& Open(const GpuUuid& uuid) {
    const gpu::Driver& cu = LoadDriver();
    for (size_t ordinal = 0; ordinal < uuids_.size(); ++ordinal) {
      if (uuids_[ordinal] != uuid) continue;
      std::unique_ptr<Device>& device = opened_[ordinal];
      if (device) return *device;
      device = std::make_unique<Device>(cu, static_cast<int>(ordinal), options_, tasks_);
      peer_access_.Add(*device);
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
      uuids_.resize(std::min<size_t>(uuids_.size(), kMaxGpusPerNode));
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

  std::shared_ptr<const Mapping> TrackMapping(Device& device,
                                              std::unique_ptr<cuda::Import> memory) {
    Register(device);
    ++device.mapped_buffers;
    device.mapped_bytes += memory->size;
    const auto unmap = [this, &device](const cuda::Import* dropped) {
      --device.mapped_buffers;
      device.mapped_bytes -= dropped->size;
      tasks_.Post(UnmappingSequence(device.context().uuid), [this, dropped] {
        peer_access_.Remove(*dropped);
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

  // The worker threads use these. Once the driver is loaded, only a GPU's own thread changes its
  // entry.
  std::mutex loading_;
  std::optional<gpu::Driver> driver_;
  std::vector<GpuUuid> uuids_;
  std::vector<std::unique_ptr<Device>> opened_;
  PeerAccess peer_access_;

  Devices devices_;
  std::optional<Error> fault_while_opening_;
  DriverTasks tasks_;
  CommunicatorPool communicators_{options_, tasks_};
  LaunchScheduler nccl_scheduler_{communicators_};
  PeerScheduler peer_scheduler_;
  LaunchOrder launch_order_;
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

std::unique_ptr<CudaEngine> CudaEngine::Create(cuda::Options options, TaskQueue& loop) {
  return std::make_unique<cuda::CudaEngineImpl>(std::move(options), loop);
}

}  // namespace gradbus::engine
