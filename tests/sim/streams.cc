// Streams and their hardware queues, events, captures, and the memory operations that streams run.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <list>
#include <random>
#include <thread>
#include <utility>

#include "tests/sim/graph.h"

// NOLINTBEGIN(readability-identifier-naming): cuda.h names these.
struct CUstream_st {
  enum class Capture : uint8_t { kNone, kRelaxed, kGlobal, kInvalidated };

  CUcontext context = nullptr;
  gradbus::sim::HardwareQueue* queue = nullptr;
  Capture capture = Capture::kNone;
  CUgraph graph = nullptr;  // That which it captures.
  std::set<size_t> after;   // The nodes of that which its next work follows.
  uint64_t queued = 0;
  uint64_t finished = 0;
};

// A place in a stream. It is reached once so much of the stream's work has finished.
struct Place {  // NOLINT(misc-use-internal-linkage): an event is one.
  bool reached() const { return stream == nullptr || stream->finished >= count; }

  CUstream stream = nullptr;
  uint64_t count = 0;
};

// One that was recorded in a capture has these two instead of a place.
struct CUevent_st : Place {
  CUgraph graph = nullptr;
  std::set<size_t> after{};  // NOLINT(readability-redundant-member-init)
};
// NOLINTEND(readability-identifier-naming)

namespace gradbus::sim {

// A thread that runs the work of some streams, one piece at a time.
struct HardwareQueue {
  struct Work {
    Place place;  // That before it, in its own stream.
    Place after;  // An order that CUDA was told of.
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
  if (stream->graph != nullptr) return {{}, stream->graph, stream->after};
  return {{stream, stream->queued}};
}

// The stream must be capturing, and its context locked.
void AddNode(CUstream stream, std::function<CUresult(CUstream)> launch) {
  stream->after.insert(stream->graph->nodes.size());
  stream->graph->nodes.push_back(std::move(launch));
}

// An external node uses its event at each launch, as a call outside any graph would.
CUresult AddExternalNode(CUstream stream, std::function<CUresult(CUstream)> launch) {
  const std::scoped_lock lock(stream->context->mutex);
  if (stream->graph == nullptr) return CUDA_ERROR_ILLEGAL_STATE;
  AddNode(stream, std::move(launch));
  return CUDA_SUCCESS;
}

// A stream that waits for a captured event joins that capture.
CUresult CaptureWork(CUstream stream, const CUevent_st& after, std::function<bool(CUcontext)> run) {
  if (after.stream != nullptr) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  if (stream->graph == nullptr) {
    const auto origin =
        std::ranges::find(stream->context->streams, after.graph, &CUstream_st::graph);
    if (origin == stream->context->streams.end()) return CUDA_ERROR_INVALID_VALUE;
    stream->graph = after.graph;
    stream->capture = (*origin)->capture;
  }
  stream->after.insert(after.after.begin(), after.after.end());
  if (run) AddNode(stream, [run = std::move(run)](CUstream on) { return Enqueue(on, run); });
  return CUDA_SUCCESS;
}

CUresult Push(CUstream stream, const CUevent_st& after, std::function<bool(CUcontext)> run) {
  SIM_TRY(CheckContext());
  stream = Resolve(stream);
  if (stream->context != CurrentContext()) return CUDA_ERROR_INVALID_HANDLE;
  const std::scoped_lock lock(stream->context->mutex);
  if (stream->graph != nullptr || after.graph != nullptr)
    return CaptureWork(stream, after, std::move(run));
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

CUresult Query(const Place& place) {
  if (place.stream == nullptr) return CUDA_SUCCESS;
  CUcontext context = place.stream->context;
  SIM_TRY(CheckCaptures(context, /*whole_context=*/false));
  const std::scoped_lock lock(context->mutex);
  SIM_TRY(context->fault);
  return place.reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult Await(const Place& place) {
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
  return context->streams.emplace_back(
      new CUstream_st{context, context->queues[number], Capture::kNone, nullptr, {}});
}

CUresult Enqueue(CUstream stream, std::function<bool(CUcontext)> work) {
  return Push(stream, {}, std::move(work));
}

CUresult Drain(CUcontext context) {
  std::unique_lock lock(context->mutex);
  std::vector<Place> ends;
  ends.reserve(context->streams.size());
  for (CUstream stream : context->streams) ends.push_back({stream, stream->queued});
  context->progressed.wait(lock, [&] { return std::ranges::all_of(ends, &Place::reached); });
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
  static std::atomic<uint64_t> captures = 0;
  stream->graph = new CUgraph_st{++captures, {}, {}};
  return CheckContext();
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const std::scoped_lock lock(stream->context->mutex);
  std::unique_ptr<CUgraph_st> captured(stream->graph);
  CUresult result = CheckContext();
  if (stream->after.size() != captured->nodes.size()) result = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
  for (CUstream each : stream->context->streams) {
    if (each->graph != captured.get()) continue;
    if (std::exchange(each->capture, Capture::kNone) == Capture::kInvalidated)
      result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    each->graph = nullptr;
    each->after.clear();
  }
  *graph = result == CUDA_SUCCESS ? captured.release() : nullptr;
  return result;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** /*dependencies*/,
                                size_t* /*count*/) {
  SIM_TRY(cuStreamIsCapturing(stream, status));
  *graph = EndOf(Resolve(stream)).graph;
  *id = *graph != nullptr ? (*graph)->id : 0;
  return CUDA_SUCCESS;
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

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  if (flags != CU_EVENT_RECORD_EXTERNAL) return cuEventRecord(event, stream);
  return AddExternalNode(stream, [event](CUstream on) { return cuEventRecord(event, on); });
}

CUresult cuEventQuery(CUevent event) {
  ++event_polls;
  return Query(*event);
}

CUresult cuEventSynchronize(CUevent event) { return Await(*event); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  if (flags == CU_EVENT_WAIT_EXTERNAL)
    return AddExternalNode(stream, [event](CUstream on) { return Push(on, *event, nullptr); });
  Record("wait", 0, 0, 0);
  return Push(stream, *event, nullptr);
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value,
                             unsigned flags) {
  if (flags != CU_STREAM_WAIT_VALUE_GEQ) return CUDA_ERROR_INVALID_VALUE;
  Record("wait", 0, 0, 0);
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
