// The Python class Handle, with a method for each kind of operation.

#include <array>
#include <memory>
#include <span>

#include "client/python/module/binding.h"
#include "client/python/module/handle.h"
#include "client/python/module/snapshots.h"

namespace gradbus::python {
namespace {

struct HandleObject {
  PyObject header;
  Handle* handle;
};

PyObject* NewHandle(PyTypeObject* type, PyObject*, PyObject*) {
  return ReturnToPython([&] {
    Ref self = Ref::Steal(PyType_GenericNew(type, nullptr, nullptr));
    reinterpret_cast<HandleObject*>(self.get())->handle = new Handle(self.get());
    return self;
  });
}

void DeleteHandle(PyObject* self) {
  // A forked child and an ending interpreter drop handles that are open. Their arrays stay.
  Handle* const handle = reinterpret_cast<HandleObject*>(self)->handle;
  if (handle != nullptr && !handle->holds_group()) delete handle;
  FreeInstance(self);
}

uint64_t AllReduce(Handle& handle, PyObject* inputs, PyObject* outputs, uint64_t timeout_ms,
                   void* stream, uint32_t reduction, uint32_t reduce_type, double scale) {
  OperationBuilder builder = handle.Begin(GRADBUS_ALL_REDUCE, timeout_ms, stream);
  builder.SetReduction(reduction, reduce_type, scale);
  builder.AddWhole(inputs, outputs);
  return handle.Submit(builder);
}

uint64_t ReduceScatter(Handle& handle, PyObject* inputs, PyObject* outputs, uint64_t timeout_ms,
                       void* stream, uint32_t reduction, uint32_t reduce_type, double scale,
                       PyObject* owners) {
  OperationBuilder builder = handle.Begin(GRADBUS_REDUCE_SCATTER, timeout_ms, stream);
  builder.SetReduction(reduction, reduce_type, scale);
  builder.AddChunked(inputs, outputs, owners, Py_None);
  return handle.Submit(builder);
}

uint64_t AllGather(Handle& handle, PyObject* inputs, PyObject* outputs, uint64_t timeout_ms,
                   void* stream, PyObject* owners, PyObject* shard_sizes) {
  OperationBuilder builder = handle.Begin(GRADBUS_ALL_GATHER, timeout_ms, stream);
  builder.AddChunked(outputs, inputs, owners, shard_sizes);
  return handle.Submit(builder);
}

uint64_t ReduceGradients(Handle& handle, PyObject* inputs, PyObject* outputs, uint64_t timeout_ms,
                         void* stream, uint32_t reduction, uint32_t reduce_type, double scale,
                         PyObject* shard_sizes, uint32_t level, PyObject* accumulators) {
  OperationBuilder builder = handle.Begin(GRADBUS_REDUCE_GRADIENT, timeout_ms, stream);
  builder.SetReduction(reduction, reduce_type, scale);
  builder.op().level = level;
  if (outputs == Py_None) builder.op().flags |= GRADBUS_NO_SYNC;
  builder.AddChunked(inputs, outputs, Py_None, shard_sizes);
  if (accumulators != Py_None) {
    builder.op().flags |= GRADBUS_ACCUMULATE;
    builder.AddAccumulators(accumulators);
  }
  return handle.Submit(builder);
}

uint64_t Broadcast(Handle& handle, PyObject* inputs, PyObject* outputs, uint64_t timeout_ms,
                   void* stream, int32_t root) {
  OperationBuilder builder = handle.Begin(GRADBUS_BROADCAST, timeout_ms, stream);
  builder.op().root = root;
  builder.AddWhole(inputs, outputs);
  return handle.Submit(builder);
}

uint64_t Scatter(Handle& handle, PyObject* inputs, PyObject* outputs, uint64_t timeout_ms,
                 void* stream, PyObject* routes) {
  OperationBuilder builder = handle.Begin(GRADBUS_SCATTER, timeout_ms, stream);
  builder.AddMoves(inputs, outputs, routes);
  return handle.Submit(builder);
}

uint64_t Barrier(Handle& handle, uint64_t timeout_ms) {
  OperationBuilder builder = handle.Begin(GRADBUS_BARRIER, timeout_ms, nullptr);
  return handle.Submit(builder);
}

template <gradbus_kind kKind>
uint64_t Message(Handle& handle, PyObject* array, uint64_t timeout_ms, void* stream, int32_t peer,
                 int32_t tag) {
  OperationBuilder builder = handle.Begin(kKind, timeout_ms, stream);
  builder.op().peer = peer;
  builder.op().tag = tag;
  builder.AddMessage(array);
  return handle.Submit(builder);
}

void CheckGroup(Handle& handle) { handle.CallLibrary(gradbus_group_check, nullptr); }

void AbortGroup(Handle& handle, uint32_t status, const char* reason) {
  handle.CallLibrary(gradbus_abort_with, static_cast<gradbus_status>(status), reason);
}

bool IsReplacement(Handle& handle) {
  int replacement = 0;
  handle.CallLibrary(gradbus_is_replacement, &replacement);
  return replacement != 0;
}

void SetTimeout(Handle& handle, uint64_t timeout_ms) {
  handle.CallLibrary(gradbus_set_timeout, timeout_ms);
}

bool IsMatched(Handle& handle, uint64_t fence) {
  return handle.CallLibrary(gradbus_test_matched, fence);
}

int OpenDescriptor(Handle& handle, uint64_t fence) {
  int descriptor = -1;
  handle.CallLibrary(gradbus_fence_fd, fence, &descriptor);
  return descriptor;
}

Ref ResultOf(Handle& handle, uint64_t fence) {
  gradbus_result result = GRADBUS_RESULT_INIT;
  handle.CallLibrary(gradbus_get_result, fence, &result);
  const Ref ranks = TupleOf(std::span(result.nonfinite_ranks).first(result.nonfinite_rank_count));
  return Tuple(result.sum_of_squares, result.nonfinite_count, ranks, result.source);
}

}  // namespace

Handle& Handle::Of(PyObject* self) { return *reinterpret_cast<HandleObject*>(self)->handle; }

void AddHandle(PyObject* module) {
  static std::array methods = {
      Bind<AllReduce>("all_reduce"),
      Bind<ReduceScatter>("reduce_scatter"),
      Bind<AllGather>("all_gather"),
      Bind<ReduceGradients>("reduce_gradients"),
      Bind<Broadcast>("broadcast"),
      Bind<Scatter>("scatter"),
      Bind<Barrier>("barrier"),
      Bind<Message<GRADBUS_SEND>>("send"),
      Bind<Message<GRADBUS_RECV>>("recv"),
      Bind<CheckGroup>("check"),
      Bind<AbortGroup>("_abort"),
      Bind<IsReplacement>("is_replacement"),
      Bind<&Handle::SetLocation>("set_location"),
      Bind<SetTimeout>("set_timeout"),
      Bind<OpenDescriptor>("open_descriptor"),
      Bind<ResultOf>("result"),
      Bind<SnapshotAgree>("snapshot_agree"),
      Bind<SnapshotCommit>("snapshot_commit"),
      Bind<SnapshotWait>("snapshot_wait"),
      Bind<SnapshotWaitForCopies>("snapshot_wait_for_copies"),
      Bind<SnapshotSize>("snapshot_size"),
      Bind<SnapshotRestore>("snapshot_restore"),
      Bind<SnapshotDiscard>("snapshot_discard"),
      Bind<IsMatched>("_is_matched"),
      Bind<&Handle::Assignment>("assignment"),
      Bind<&Handle::Wait>("wait_briefly"),
      Bind<&Handle::ReleaseArrays>("release_arrays"),
      Bind<&Handle::ReleaseFinished>("release_finished"),
      Bind<&Handle::Lend>("lend"),
      Bind<&Handle::CloseAtExit>("close_at_exit"),
      Bind<&Handle::Open>("_open"),
      Bind<&Handle::Close>("_close"),
      Bind<&Handle::closed>("_is_closed"),
      Bind<&Handle::lent>("_is_lent"),
      Bind<&Handle::Rejoin>("_rejoin"),
      Bind<&Handle::SubmitCopies>("_submit_copies"),
      Bind<&Handle::StreamWait>("_stream_wait"),
      Bind<&Handle::StreamFlush>("stream_flush"),
      Bind<&Handle::GiveUp>("_give_up"),
      Bind<&Handle::Collectives>("_collectives"),
      Bind<&Handle::Messages>("_messages"),
      Bind<&Handle::collective_count>("_collective_count"),
      Bind<&Handle::submitted>("submitted"),
      Bind<&Handle::has_write_backs>("_has_write_backs"),
      Bind<&Handle::has_graphs>("_has_graphs"),
      PyMethodDef{},
  };
  std::array slots = {Slot(Py_tp_new, NewHandle), Slot(Py_tp_dealloc, DeleteHandle),
                      Slot(Py_tp_methods, methods.data()), PyType_Slot{}};
  AddClass(module, "gradbus._C.Handle", sizeof(HandleObject), slots.data());
}

}  // namespace gradbus::python
