#include "client/xla/interpreter.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <memory>
#include <utility>

namespace gradbus::ffi {
namespace {

PyObject* failure_callback = nullptr;

// Holds the interpreter's lock, on any thread.
class InterpreterLock {
 public:
  InterpreterLock() = default;
  InterpreterLock(const InterpreterLock&) = delete;
  InterpreterLock& operator=(const InterpreterLock&) = delete;
  ~InterpreterLock() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

struct PythonException {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
};

// Takes the current exception, and has the main thread raise it once it runs Python again.
void RaiseLater() {
  auto exception = std::make_unique<PythonException>();
  PyErr_Fetch(&exception->type, &exception->value, &exception->traceback);
  const auto restore = [](void* argument) {
    const std::unique_ptr<PythonException> pending(static_cast<PythonException*>(argument));
    PyErr_Restore(pending->type, pending->value, pending->traceback);
    return -1;
  };
  Py_AddPendingCall(restore, exception.release());
}

}  // namespace

void SetFailureCallback(PyObject* callback) {
  const InterpreterLock lock;
  Py_IncRef(callback);
  Py_DecRef(std::exchange(failure_callback, callback));
}

void NoteFailure(int64_t group, gradbus_status status, const std::string& message) {
  const InterpreterLock lock;
  PyObject* result = PyObject_CallFunction(failure_callback, "lis", group, status, message.c_str());
  if (result == nullptr) RaiseLater();  // Such as KeyboardInterrupt.
  Py_DecRef(result);
}

bool RunSignalHandlers() {
  if (syscall(SYS_gettid) != getpid()) return false;
  const InterpreterLock lock;
  if (PyErr_CheckSignals() == 0) return false;
  RaiseLater();
  return true;
}

}  // namespace gradbus::ffi
