#include "daemon/engine/cuda/stream.h"

#include <sched.h>

namespace gradbus::engine::cuda {

Stream::Stream(const gpu::Context& context, Milliseconds timeout)
    : context_(context), timeout_(timeout) {
  const gpu::ContextScope scope(context_);
  handle_ = context_.driver->NewUrgentStream();
}

Stream::~Stream() {
  for (CUevent event : marks_) context_.driver->cuEventDestroy(event);
  for (CUevent event : spare_) context_.driver->cuEventDestroy(event);
}

uint64_t Stream::Mark() {
  const gpu::Driver& cu = *context_.driver;
  const gpu::ContextScope scope(context_);
  if (spare_.empty()) {
    CUevent event = nullptr;
    cu.Check(cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create an event");
    spare_.push_back(event);
  }
  cu.Check(cu.cuEventRecord(spare_.back(), handle_), "record an event");
  if (marks_.empty()) deadline_ = Clock::now() + timeout_;
  marks_.push_back(spare_.back());
  spare_.pop_back();
  return reached_ + marks_.size();
}

bool Stream::HasReached(uint64_t mark) {
  for (; reached_ < mark; ++reached_) {
    const gpu::ContextScope scope(context_);
    // This is read first, so that a pause of this process is not blamed on the GPU.
    const Time now = Clock::now();
    const CUresult result = context_.driver->cuEventQuery(marks_.front());
    if (result == CUDA_ERROR_NOT_READY) {
      if (now < deadline_) return false;
      stalled_ = true;
      Throw(ErrorCode::kGpuFailed, "a kernel or a copy did not finish within {} s",
            Seconds(timeout_));
    }
    context_.driver->Check(result, "run a kernel or a copy");
    spare_.push_back(marks_.front());
    marks_.pop_front();
    deadline_ = now + timeout_;
  }
  return true;
}

void Stream::Drain(uint64_t mark) try {
  if (mark == 0) mark = Mark();
  while (!HasReached(mark)) sched_yield();
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the GPU's next user finds it failed.
}

}  // namespace gradbus::engine::cuda
