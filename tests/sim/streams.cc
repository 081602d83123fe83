// Streams, events, and the copies and memory operations that run on them.
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <random>
#include <thread>
#include <utility>

#include "tests/sim/sim.h"

// NOLINTBEGIN(readability-identifier-naming): cuda.h names these.
struct CUstream_st {
  void Run() {
    using std::chrono::microseconds;
    std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [this] { return !queue.empty(); });
      const auto work = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      do {
        std::this_thread::sleep_for(microseconds(random() % 150));
      } while (context->fault == CUDA_SUCCESS && !work(context));
      lock.lock();
      ++finished;
      changed.notify_all();
    }
  }

  uint64_t Queued() {
    const std::scoped_lock lock(mutex);
    return queued;
  }
  CUresult Query(uint64_t count) {
    const std::scoped_lock lock(mutex);
    SIM_TRY(context->fault);
    return finished >= count ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  }
  CUresult Await(uint64_t count) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return finished >= count; });
    return context->fault;
  }

  CUcontext context = nullptr;
  std::atomic<bool> capturing = false;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<bool(CUcontext)>> queue;
  uint64_t queued = 0;
  uint64_t finished = 0;
};

struct CUevent_st {
  CUstream stream = nullptr;
  uint64_t count = 0;
};
// NOLINTEND(readability-identifier-naming)

namespace gradbus::sim {
namespace {

// The thread must have a context.
CUstream Resolve(CUstream stream) {
  if (stream != nullptr && stream != CU_STREAM_LEGACY) return stream;
  const std::scoped_lock lock(CurrentContext()->mutex);
  return CurrentContext()->streams.front();
}

CUresult EnqueueOnWord(CUstream stream, CUdeviceptr address,
                       const std::function<bool(std::atomic_ref<uint64_t>)>& work) {
  SIM_TRY(CheckContext());
  if (address % 8 != 0 || !IsReachable(CurrentContext(), address, 8))
    return CUDA_ERROR_INVALID_VALUE;
  return Enqueue(stream, [address, work](CUcontext context) {
    auto* word = reinterpret_cast<uint64_t*>(Reach(context, address, 8));
    return word == nullptr || work(std::atomic_ref(*word));
  });
}

}  // namespace

CUstream NewStream(CUcontext context) {
  auto* stream = new CUstream_st;
  stream->context = context;
  std::thread(&CUstream_st::Run, stream).detach();
  const std::scoped_lock lock(context->mutex);
  return context->streams.emplace_back(stream);
}

CUresult Enqueue(CUstream stream, std::function<bool(CUcontext)> work) {
  SIM_TRY(CheckContext());
  stream = Resolve(stream);
  if (stream->context != CurrentContext()) return CUDA_ERROR_INVALID_HANDLE;
  const std::scoped_lock lock(stream->mutex);
  stream->queue.push_back(std::move(work));
  ++stream->queued;
  stream->changed.notify_all();
  return CUDA_SUCCESS;
}

}  // namespace gradbus::sim

using namespace gradbus::sim;  // NOLINT(google-build-using-namespace)

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned /*flags*/, int /*priority*/) {
  SIM_TRY(CheckContext());
  *stream = NewStream(CurrentContext());
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  SIM_TRY(CheckContext());
  *context = Resolve(stream)->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  stream->capturing = true;
  return CheckContext();
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* /*graph*/) {
  stream->capturing = false;
  return CheckContext();
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  SIM_TRY(CheckContext());
  *status =
      Resolve(stream)->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  SIM_TRY(CheckContext());
  return Resolve(stream)->Query(Resolve(stream)->Queued());
}

CUresult cuStreamSynchronize(CUstream stream) {
  SIM_TRY(CheckContext());
  return Resolve(stream)->Await(Resolve(stream)->Queued());
}

CUresult cuCtxSynchronize() {
  SIM_TRY(CheckContext());
  std::unique_lock lock(CurrentContext()->mutex);
  const std::vector<CUstream> streams = CurrentContext()->streams;
  lock.unlock();
  for (CUstream stream : streams) SIM_TRY(cuStreamSynchronize(stream));
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  static std::mutex mutex;
  static auto* const events = new std::deque<CUevent_st>;
  const std::scoped_lock lock(mutex);
  *event = &events->emplace_back();
  return CheckContext();
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  SIM_TRY(CheckContext());
  *event = {Resolve(stream), Resolve(stream)->Queued()};
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  return event->stream == nullptr ? CUDA_SUCCESS : event->stream->Query(event->count);
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value,
                             unsigned flags) {
  if (flags != CU_STREAM_WAIT_VALUE_GEQ) return CUDA_ERROR_INVALID_VALUE;
  return EnqueueOnWord(stream, address, [value](std::atomic_ref<uint64_t> word) {
    return static_cast<int64_t>(word.load() - value) >= 0;
  });
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value,
                              unsigned /*flags*/) {
  if (Injected("stream-write-error")) return CUDA_ERROR_INVALID_VALUE;
  return EnqueueOnWord(stream, address, [value](std::atomic_ref<uint64_t> word) {
    word.store(value);
    return true;
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  SIM_TRY(CheckContext());
  if (!IsReachable(CurrentContext(), to, bytes) || !IsReachable(CurrentContext(), from, bytes)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return Enqueue(stream, [=](CUcontext context) {
    if (Held("hold-copies")) return false;
    std::byte* target = Reach(context, to, bytes);
    const std::byte* source = Reach(context, from, bytes);
    if (target != nullptr && source != nullptr) std::memcpy(target, source, bytes);
    return true;
  });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  SIM_TRY(cuStreamSynchronize(nullptr));
  if (!IsReachable(CurrentContext(), to, bytes)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(Reach(CurrentContext(), to, bytes), from, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  SIM_TRY(cuStreamSynchronize(nullptr));
  if (!IsReachable(CurrentContext(), from, bytes)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(to, Reach(CurrentContext(), from, bytes), bytes);
  return CUDA_SUCCESS;
}
