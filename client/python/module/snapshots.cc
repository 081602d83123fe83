#include "client/python/module/snapshots.h"

#include <cstring>
#include <utility>
#include <vector>

#include "client/python/module/binding.h"
#include "client/python/module/dtypes.h"
#include "client/python/module/view.h"

namespace gradbus::python {
namespace {

// What a signal handler has raised while this thread waited in the library.
thread_local PyObject* interruption = nullptr;

int RunSignalHandlers() {
  const PyGILState_STATE state = StoppingAtExit(PyGILState_Ensure);
  if (interruption == nullptr && PyErr_CheckSignals() != 0) {
    PyObject* type = nullptr;
    PyObject* traceback = nullptr;
    PyErr_Fetch(&type, &interruption, &traceback);
    PyErr_NormalizeException(&type, &interruption, &traceback);
    if (traceback != nullptr) PyException_SetTraceback(interruption, traceback);
    Py_DecRef(type);
    Py_DecRef(traceback);
  }
  PyGILState_Release(state);
  return interruption != nullptr ? 1 : 0;
}

// Makes a call that waits for other ranks. An interruption replaces the abort that it has caused.
template <class Function, class... Arguments>
void CallInterruptibly(Handle& handle, Function function, Arguments... arguments) {
  handle.CallLibrary(gradbus_snapshot_set_interrupt_check, RunSignalHandlers);
  try {
    handle.CallLibrary(function, arguments...);
  } catch (const PythonError&) {
    if (interruption == nullptr) throw;
    PyErr_Clear();
  }
  if (interruption != nullptr) Raise(Ref::Steal(std::exchange(interruption, nullptr)));
}

[[noreturn]] void RefuseBuffer(PyObject* name, const char* problem) {
  Raise(Call(Import("gradbus._errors", "InvalidArgumentError"),
             Ref::Steal(PyUnicode_FromFormat("buffer %R %s", name, problem))));
}

// The text lives as long as `name`.
const char* BufferName(PyObject* name) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(name, &size);
  if (text != nullptr && std::cmp_equal(std::strlen(text), size)) return text;
  PyErr_Clear();
  RefuseBuffer(name, "has no valid name; give it a string without NUL characters");
}

// Describes a list of Buffer tuples. `views` gets what keeps their memory alive.
std::vector<gradbus_buffer> DescribeBuffers(PyObject* buffers, const Ref& views, bool written) {
  const Items items(buffers);
  std::vector<gradbus_buffer> described(items.size(), GRADBUS_BUFFER_INIT);
  for (Py_ssize_t i = 0; i < std::ssize(described); ++i) {
    const Ref tuple = items[i];
    const auto field = [&](int index) { return Ref::Borrow(PyTuple_GetItem(tuple.get(), index)); };
    const Ref name = field(0);
    const ViewRef view = ViewRef::Of(field(1).get(), nullptr);
    if (!view || !view->contiguous)
      RefuseBuffer(name.get(), "is no contiguous array; pass one that is");
    if (written && view->readonly) RefuseBuffer(name.get(), "is read-only; pass a writable array");
    Append(views, view.ref());
    gradbus_buffer& buffer = described[i];
    buffer.name = BufferName(name.get());
    buffer.data = view->address;
    buffer.bytes = view->count * kDTypes.at(view->dtype - 1).size;
    if (FromPython<bool>(field(2).get())) buffer.flags |= GRADBUS_REPLICATED;
    if (FromPython<bool>(field(3).get())) buffer.flags |= GRADBUS_BACKGROUND;
  }
  return described;
}

}  // namespace

int64_t SnapshotAgree(Handle& handle) {
  int64_t step = GRADBUS_NO_STEP;
  CallInterruptibly(handle, gradbus_snapshot_agree, &step);
  return step;
}

void SnapshotCommit(Handle& handle, int64_t step, PyObject* buffers, PyObject* kept) {
  const Ref views = Ref::Borrow(kept);
  const std::vector described = DescribeBuffers(buffers, views, /*written=*/false);
  CallInterruptibly(handle, gradbus_snapshot_commit, step, described.data(), described.size());
}

void SnapshotWait(Handle& handle) { CallInterruptibly(handle, gradbus_snapshot_wait); }

void SnapshotWaitForCopies(Handle& handle) { handle.CallLibrary(gradbus_snapshot_wait_for_copies); }

uint64_t SnapshotSize(Handle& handle, PyObject* name) {
  uint64_t bytes = 0;
  handle.CallLibrary(gradbus_snapshot_size, BufferName(name), &bytes);
  return bytes;
}

void SnapshotRestore(Handle& handle, PyObject* buffers) {
  const Ref views = NewList();
  const std::vector described = DescribeBuffers(buffers, views, /*written=*/true);
  handle.CallLibrary(gradbus_snapshot_restore, described.data(), described.size());
}

void SnapshotDiscard(Handle& handle) { CallInterruptibly(handle, gradbus_snapshot_discard); }

}  // namespace gradbus::python
