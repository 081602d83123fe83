#include "client/python/module/handle.h"

#include <algorithm>
#include <memory>
#include <ranges>
#include <tuple>
#include <utility>

#include "client/python/module/errors.h"

namespace gradbus::python {
namespace {

bool IsMessageKind(const gradbus_op& op) {
  return op.kind == GRADBUS_SEND || op.kind == GRADBUS_RECV;
}

bool IsContiguous(const TensorViews& views) {
  return (!views.input || views.input->contiguous) && (!views.output || views.output->contiguous);
}

Operation& OperationOf(PyObject* capsule) {
  void* const pointer = PyCapsule_GetPointer(capsule, "gradbus operation");
  if (pointer == nullptr) throw PythonError();
  return *static_cast<Operation*>(pointer);
}

Ref CapsuleOf(Operation operation) {
  auto held = std::make_unique<Operation>(std::move(operation));
  Ref capsule = Ref::Steal(PyCapsule_New(held.get(), "gradbus operation",
                                         [](PyObject* self) { delete &OperationOf(self); }));
  std::ignore = held.release();
  return capsule;
}

}  // namespace

Ref Handle::Unfinished::Describe() const {
  const Ref written = NewList();
  for (const TensorViews& each : views) {
    if (each.output) Append(written, each.output.ref());
    if (each.accumulator) Append(written, each.accumulator.ref());
  }
  return Tuple(fence, kind, on_gpu, awaited, given_up, written, write_back);
}

Handle::Use::Use(Handle& handle) : handle_(handle) {
  if (handle.closed_) {
    const Ref name = Attribute(handle.self_, "name");
    const Ref message =
        Ref::Steal(PyUnicode_FromFormat("this rank has left group %R; join again", name.get()));
    Raise(Call(Import("gradbus._errors", "InvalidArgumentError"), message));
  }
  ++handle.users_;
}

void Handle::Open(gradbus_group* group) {
  group_ = group;
  users_ = 1;
  closed_ = false;
  Assignment();
}

void Handle::Close() {
  if (!std::exchange(closed_, true)) Unref();
}

void Handle::CloseAtExit() {
  if (std::exchange(closed_, true)) return;
  Py_INCREF(self_);  // The arrays must outlive the interpreter.
  Check(gradbus_finish_at_exit(group_));
}

uintptr_t Handle::Lend(PyObject* finish, PyObject* before_submit) {
  const Use use(*this);
  finish_ = Ref::Borrow(finish);
  before_submit_ = Ref::Borrow(before_submit);
  return reinterpret_cast<uintptr_t>(group_);
}

// NOLINTNEXTLINE(bugprone-exception-escape): without memory for a set's node it may as well end.
void Handle::Unref() noexcept {
  if (--users_ > 0) return;
  // The last call may be on its way out with an exception.
  PyObject* type = nullptr;
  PyObject* error = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &error, &traceback);
  if (const Ref finish = std::exchange(finish_, {})) {
    Py_DecRef(StoppingAtExit([&] { return PyObject_CallNoArgs(finish.get()); }));
    if (PyErr_Occurred()) PyErr_WriteUnraisable(finish.get());
  } else {
    WithoutGil(
        [&] { return gradbus_finish(group_, 0); });  // The caller has dealt with the outcome.
  }
  for (const uint64_t fence : std::views::keys(messages_)) abandoned_.insert(fence);
  write_backs_due_ = 0;
  before_submit_ = {};
  std::ignore = std::exchange(collectives_, {});
  std::ignore = std::exchange(messages_, {});
  PyErr_Restore(type, error, traceback);
}

void Handle::Fail(gradbus_status status) {
  const Ref error = LastError(status);
  // Any other error has only refused this call.
  if (WithoutGil([&] { return gradbus_group_check(group_, nullptr); }) == status)
    Call(Attribute(self_, "note_failure_reported"));
  Raise(error);
}

gradbus_status Handle::Test(uint64_t fence) {
  return WithoutGil([&] { return gradbus_test(group_, fence); });
}

Ref Handle::Assignment() {
  if (!closed_) {
    rank_ = gradbus_rank(group_);
    world_size_ = gradbus_world_size(group_);
    generation_ = gradbus_generation(group_);
  }
  return Tuple(rank_, world_size_, generation_);
}

bool Handle::Rejoin(bool shrink, uint64_t timeout_ms, uint64_t wait_ms) {
  const Use use(*this);
  gradbus_rejoin_options options = GRADBUS_REJOIN_OPTIONS_INIT;
  options.flags = shrink ? GRADBUS_SHRINK : 0;
  options.timeout_ms = timeout_ms;
  if (!CallLibrary(gradbus_rejoin, &options, wait_ms)) return false;
  // Nothing writes the arrays of the operations that have failed any more.
  std::vector<uint64_t> fences;
  fences.reserve(collectives_.size() + messages_.size());
  for (const Unfinished& collective : collectives_) fences.push_back(collective.fence);
  for (const uint64_t fence : std::views::keys(messages_)) fences.push_back(fence);
  for (const uint64_t fence : fences) {
    if (Test(fence) <= GRADBUS_PENDING) continue;
    if (IsMessage(fence)) abandoned_.insert(fence);
    Remove(fence);
  }
  ReleaseCollectives();
  ReleaseMessages(messages_.size());
  return true;
}

OperationBuilder Handle::Begin(gradbus_kind kind, uint64_t timeout_ms, void* stream) {
  if (before_submit_) Call(Ref(before_submit_));
  return {self_, rank_, world_size_, kind, timeout_ms, stream};
}

uint64_t Handle::Submit(OperationBuilder& builder) {
  Operation operation = builder.Finish();
  const Use use(*this);
  ++submitted_;
  const bool message = IsMessageKind(operation.op);
  // Testing two messages for each new one keeps up with those that nobody waits for.
  message ? ReleaseMessages(2) : ReleaseCollectives();
  if ((message || write_backs_due_ == 0) && std::ranges::all_of(operation.views, IsContiguous))
    return Enqueue(std::move(operation), {});
  const Ref views = NewList();
  for (const TensorViews& each : operation.views)
    Append(views, Tuple(each.input.ref(), each.output.ref(), each.accumulator.ref()));
  const auto stream = reinterpret_cast<uintptr_t>(operation.op.stream);
  const Ref fence = Call(Attribute(self_, "_submit_with_copies"), CapsuleOf(std::move(operation)),
                         views, stream, message);
  return PyLong_AsUnsignedLongLong(fence.get());
}

uint64_t Handle::SubmitCopies(PyObject* capsule, PyObject* inputs, PyObject* outputs,
                              PyObject* write_back) {
  Operation operation = std::move(OperationOf(capsule));
  for (Py_ssize_t i = 0; i < std::ssize(operation.views); ++i) {
    operation.views[i].input = ViewRef::Of(Items(inputs)[i].get(), nullptr);
    operation.views[i].output = ViewRef::Of(Items(outputs)[i].get(), nullptr);
  }
  const Use use(*this);
  return Enqueue(std::move(operation), write_back == Py_None ? Ref() : Ref::Borrow(write_back));
}

uint64_t Handle::Enqueue(Operation operation, Ref write_back) {
  Unfinished entry;
  for (size_t i = 0; i < operation.views.size(); ++i) {
    const auto& [input, output, accumulator] = operation.views[i];
    operation.tensors[i].input = input.address();
    operation.tensors[i].output = output.address();
    operation.tensors[i].accumulator = accumulator.address();
    entry.on_gpu |= (input && input->on_gpu) || (output && output->on_gpu);
  }
  operation.op.tensors = operation.tensors.data();
  operation.op.tensor_count = operation.tensors.size();
  uint64_t fence = 0;
  const gradbus_status status =
      WithoutGil([&] { return gradbus_submit(group_, &operation.op, &fence); });
  if (status != GRADBUS_OK) Fail(status);
  entry.fence = fence;
  entry.kind = operation.op.kind;
  entry.views = std::move(operation.views);
  entry.write_back = std::move(write_back);
  // A collective in a CUDA graph has such a fence too.
  if (IsMessage(fence)) {
    has_graphs_ |= !IsMessageKind(operation.op);
    messages_.emplace(fence, std::move(entry));
    return fence;
  }
  if (entry.write_back) ++write_backs_due_;
  // Another thread may have submitted later, and got the GIL back sooner.
  auto place = collectives_.end();
  while (place != collectives_.begin() && std::prev(place)->fence > fence) --place;
  if (place == collectives_.end()) {
    collectives_.push_back(std::move(entry));
  } else {
    collectives_.insert(place, std::move(entry));
  }
  return fence;
}

bool Handle::Wait(uint64_t fence, uint64_t timeout_ms) {
  const bool known = IsMessage(fence) ? !abandoned_.contains(fence)
                                      : succeeded_.begin <= fence && fence < succeeded_.end;
  if (known && Find(fence) == nullptr) return true;
  const Use use(*this);
  if (!CallLibrary(gradbus_wait, fence, timeout_ms)) return false;
  Retire(fence);
  return true;
}

void Handle::StreamWait(uint64_t fence, void* stream, bool lazily) {
  CallLibrary(lazily ? gradbus_stream_wait_lazily : gradbus_stream_wait, fence, stream);
  if (Unfinished* const entry = Find(fence)) entry->awaited = true;
}

void Handle::StreamFlush(uint64_t fence, void* stream) {
  CallLibrary(gradbus_stream_flush, fence, stream);
}

void Handle::GiveUp(uint64_t fence) {
  if (Unfinished* const entry = Find(fence)) entry->given_up = true;
}

void Handle::ReleaseArrays(uint64_t fence) {
  if (Unfinished* const entry = Find(fence)) std::ignore = std::exchange(entry->views, {});
}

void Handle::ReleaseFinished() {
  if (closed_) return;
  const Use use(*this);
  ReleaseCollectives();
  ReleaseMessages(messages_.size());
}

Ref Handle::Collectives(uint64_t after) {
  // Describing allocates, which may run the garbage collector and so change the queue.
  const auto first = std::ranges::upper_bound(collectives_, after, {}, &Unfinished::fence);
  const std::vector entries(first, collectives_.end());
  Ref list = NewList();
  for (const Unfinished& entry : entries) Append(list, entry.Describe());
  return list;
}

Ref Handle::Messages(uint64_t only) {
  const auto [first, last] =
      only != 0 ? messages_.equal_range(only) : std::pair(messages_.begin(), messages_.end());
  const std::map entries(first, last);
  Ref list = NewList();
  for (const Unfinished& entry : std::views::values(entries)) Append(list, entry.Describe());
  return list;
}

Handle::Unfinished* Handle::Find(uint64_t fence) {
  if (IsMessage(fence)) {
    const auto found = messages_.find(fence);
    return found != messages_.end() ? &found->second : nullptr;
  }
  const auto found = std::ranges::lower_bound(collectives_, fence, {}, &Unfinished::fence);
  return found != collectives_.end() && found->fence == fence ? &*found : nullptr;
}

void Handle::ReleaseCollectives() {
  while (!collectives_.empty()) {
    const uint64_t oldest = collectives_.front().fence;
    if (Test(oldest) != GRADBUS_OK) return;
    Retire(oldest);
  }
}

void Handle::ReleaseMessages(size_t most) {
  for (size_t i = std::min(most, messages_.size()); i > 0 && !messages_.empty(); --i) {
    const auto next = messages_.upper_bound(last_tested_);
    const uint64_t fence = last_tested_ =
        (next != messages_.end() ? next : messages_.begin())->first;
    if (Test(fence) == GRADBUS_OK) Retire(fence);
  }
}

// Finishes an operation that has succeeded, and with a collective the earlier ones too. Each stays
// listed until its results are back, so that an interrupted copy is made again.
void Handle::Retire(uint64_t fence) {
  if (IsMessage(fence)) {
    if (const Unfinished* const entry = Find(fence); entry != nullptr && entry->write_back)
      Call(Ref(entry->write_back));
    return Remove(fence);
  }
  const uint64_t first = gradbus_generation_fences(fence).begin;
  while (!collectives_.empty() && collectives_.front().fence <= fence) {
    const uint64_t oldest = collectives_.front().fence;
    const Ref write_back = collectives_.front().write_back;
    if (write_back && (oldest >= first || Test(oldest) == GRADBUS_OK)) Call(write_back);
    Remove(oldest);
  }
  if (fence >= succeeded_.end) succeeded_ = {first, fence + 1};
}

// The arrays go last, since releasing them may run Python.
void Handle::Remove(uint64_t fence) {
  if (IsMessage(fence)) {
    std::ignore = messages_.extract(fence);
    return;
  }
  const auto found = std::ranges::lower_bound(collectives_, fence, {}, &Unfinished::fence);
  if (found == collectives_.end() || found->fence != fence) return;
  const Unfinished removed = std::move(*found);
  if (removed.write_back) --write_backs_due_;
  collectives_.erase(found);
}

}  // namespace gradbus::python
