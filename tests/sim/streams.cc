// Streams and their hardware queues, events, and the copies and memory operations that they run.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <list>
#include <random>
#include <thread>
#include <utility>

#include "tests/sim/sim.h"

// NOLINTBEGIN(readability-identifier-naming): cuda.h names these.
struct CUstream_st {
  enum class Capture : uint8_t { kNone, kRelaxed, kGlobal, kInvalidated };

  CUcontext context = nullptr;
  gradbus::sim::HardwareQueue* queue = nullptr;
  Capture capture = Capture::kNone;
  uint64_t queued = 0;
  uint64_t finished = 0;
};

// A place in a stream. It is reached once so much of the stream's work has finished.
struct CUevent_st {
  bool reached() const { return stream == nullptr || stream->finished >= count; }

  CUstream stream = nullptr;
  uint64_t count = 0;
};
// NOLINTEND(readability-identifier-naming)

namespace gradbus::sim {

// A thread that runs the work of some streams, one piece at a time.
struct HardwareQueue {
  struct Work {
    CUevent_st place;  // That before it, in its own stream.
    CUevent_st after;  // An order that CUDA was told of.
    std::function<bool(CUcontext)> run;
  };

  // The oldest work. With the file "reorder-streams" it is the newest that keeps the orders which
  // CUDA was told of, since cuda.h promises no more.
  std::list<Work>::iterator Next() {
    const auto ready = [](const Work& work) {
      return work.place.reached() && work.after.reached();
    };
    if (!Held("reorder-streams")) return ready(works.front()) ? works.begin() : works.end();
    const auto newest = std::ranges::find_if(works.rbegin(), works.rend(), ready);
    return newest == works.rend() ? works.end() : std::prev(newest.base());
  }

  void Run(CUcontext context) {
    std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
    const auto dawdle = [&] {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 150));
    };
    std::unique_lock lock(context->mutex);
    for (;;) {
      posted.wait(lock, [this] { return !works.empty(); });
      const auto next = Next();
      if (next == works.end()) {
        context->progressed.wait_for(lock, std::chrono::milliseconds(1));
        continue;
      }
      if (next->run) {
        lock.unlock();
        do {
          dawdle();
        } while (context->fault == CUDA_SUCCESS && !next->run(context));
        lock.lock();
      }
      ++next->place.stream->finished;
      works.erase(next);
      context->progressed.notify_all();
    }
  }

  std::condition_variable posted;
  std::list<Work> works;
};

namespace {

using Capture = CUstream_st::Capture;

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// The thread must have a context.
CUstream Resolve(CUstream stream) {
  if (stream != nullptr && stream != CU_STREAM_LEGACY) return stream;
  const std::scoped_lock lock(CurrentContext()->mutex);
  return CurrentContext()->streams.front();
}

// The place after the work that the stream now has.
CUevent_st EndOf(CUstream stream) {
  const std::scoped_lock lock(stream->context->mutex);
  return {stream, stream->queued};
}

CUresult Push(CUstream stream, const CUevent_st& after, std::function<bool(CUcontext)> run) {
  SIM_TRY(CheckContext());
  stream = Resolve(stream);
  if (stream->context != CurrentContext()) return CUDA_ERROR_INVALID_HANDLE;
  const std::scoped_lock lock(stream->context->mutex);
  stream->queue->works.push_back({{stream, stream->queued++}, after, std::move(run)});
  stream->queue->posted.notify_one();
  return CUDA_SUCCESS;
}

// Fails a call that is not allowed beside a capture, and the capture with it. Synchronizing the
// context never is. Queries and waits are, if the capture or the calling thread is relaxed.
CUresult CheckCaptures(CUcontext context, bool whole_context) {
  const std::scoped_lock lock(context->mutex);
  CUresult result = CUDA_SUCCESS;
  for (CUstream stream : context->streams) {
    const bool strict =
        stream->capture == Capture::kGlobal && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    if (stream->capture == Capture::kNone || !(whole_context || strict)) continue;
    stream->capture = Capture::kInvalidated;
    result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return result;
}

CUresult Query(const CUevent_st& place) {
  if (place.stream == nullptr) return CUDA_SUCCESS;
  CUcontext context = place.stream->context;
  SIM_TRY(CheckCaptures(context, /*whole_context=*/false));
  const std::scoped_lock lock(context->mutex);
  SIM_TRY(context->fault);
  return place.reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult Await(const CUevent_st& place) {
  if (const CUresult known = Query(place); known != CUDA_ERROR_NOT_READY) return known;
  CUcontext context = place.stream->context;
  std::unique_lock lock(context->mutex);
  context->progressed.wait(lock, [&] { return place.reached(); });
  return context->fault;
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
  const char* chosen = secure_getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  const size_t queues = chosen != nullptr ? std::stoul(chosen) : 4;
  const std::scoped_lock lock(context->mutex);
  const size_t number = context->streams.size() % queues;
  if (number == context->queues.size()) {
    std::thread(&HardwareQueue::Run, context->queues.emplace_back(new HardwareQueue), context)
        .detach();
  }
  return context->streams.emplace_back(new CUstream_st{context, context->queues[number]});
}

CUresult Enqueue(CUstream stream, std::function<bool(CUcontext)> work) {
  return Push(stream, {}, std::move(work));
}

CUresult Drain(CUcontext context) {
  std::unique_lock lock(context->mutex);
  std::vector<CUevent_st> ends;
  ends.reserve(context->streams.size());
  for (CUstream stream : context->streams) ends.push_back({stream, stream->queued});
  context->progressed.wait(lock, [&] { return std::ranges::all_of(ends, &CUevent_st::reached); });
  return context->fault;
}

}  // namespace gradbus::sim

using namespace gradbus::sim;  // NOLINT(google-build-using-namespace)

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned /*flags*/, int /*priority*/) {
  SIM_TRY(CheckContext());
  *stream = NewStream(CurrentContext());
  return CUDA_SUCCESS;
}

// Its work still runs, and its context keeps the object.
CUresult cuStreamDestroy(CUstream /*stream*/) { return CheckContext(); }

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  SIM_TRY(CheckContext());
  *context = Resolve(stream)->context;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  const std::scoped_lock lock(stream->context->mutex);
  stream->capture = mode == CU_STREAM_CAPTURE_MODE_GLOBAL ? Capture::kGlobal : Capture::kRelaxed;
  return CheckContext();
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* /*graph*/) {
  const std::scoped_lock lock(stream->context->mutex);
  if (std::exchange(stream->capture, Capture::kNone) == Capture::kInvalidated) {
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  }
  return CheckContext();
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  SIM_TRY(CheckContext());
  stream = Resolve(stream);
  const std::scoped_lock lock(stream->context->mutex);
  *status = stream->capture == Capture::kNone ? CU_STREAM_CAPTURE_STATUS_NONE
                                              : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  SIM_TRY(CheckContext());
  return Query(EndOf(Resolve(stream)));
}

CUresult cuStreamSynchronize(CUstream stream) {
  SIM_TRY(CheckContext());
  return Await(EndOf(Resolve(stream)));
}

CUresult cuCtxSynchronize() {
  SIM_TRY(CheckContext());
  SIM_TRY(CheckCaptures(CurrentContext(), /*whole_context=*/true));
  return Drain(CurrentContext());
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  SIM_TRY(CheckContext());
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

// Recording takes a turn in the hardware queue, like any work.
CUresult cuEventRecord(CUevent event, CUstream stream) {
  SIM_TRY(Push(stream, {}, nullptr));
  *event = EndOf(Resolve(stream));
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) { return Query(*event); }

CUresult cuEventSynchronize(CUevent event) { return Await(*event); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return Push(stream, *event, nullptr);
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

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  SIM_TRY(CheckContext());
  if (!IsReachable(CurrentContext(), to, bytes)) return CUDA_ERROR_INVALID_VALUE;
  return Enqueue(stream, [=](CUcontext context) {
    if (std::byte* target = Reach(context, to, bytes)) std::memcpy(target, from, bytes);
    return true;
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  SIM_TRY(CheckContext());
  if (!IsReachable(CurrentContext(), from, bytes)) return CUDA_ERROR_INVALID_VALUE;
  return Enqueue(stream, [=](CUcontext context) {
    if (const std::byte* source = Reach(context, from, bytes)) std::memcpy(to, source, bytes);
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
