// What the handlers ask of the Python interpreter. Each call takes the interpreter's lock.
#pragma once

#include <Python.h>

#include <cstdint>
#include <string>

#include "gradbus.h"

namespace gradbus::ffi {

// Sets the function that NoteFailure calls with its arguments.
void SetFailureCallback(PyObject* callback);

// Tells Python of a group's failure, on the thread whose gradbus_last_error() describes it.
// `message` is empty unless the handler has refused the operation itself.
void NoteFailure(int64_t group, gradbus_status status, const std::string& message = "");

// Runs the signal handlers if this is the main thread, on which XLA runs small programs. Returns
// whether one has raised. Its exception then arrives as soon as the thread runs Python again.
bool RunSignalHandlers();

}  // namespace gradbus::ffi
